/* Running one kernel: on the caller if it is cheap, or else spread over the session's threads. */
#include "runtime.h"

#include "float_mode.h"

enum {
  MIN_THREAD_COST = 4000, /* The cycles of work that repay handing it to one more thread. */
  MIN_CHUNK_COST = 16000, /* Chunks even out the threads, but each repeats a kernel's setup. */
  MAX_CHUNKS = 4,         /* In one thread's share. */
  POLL_COST = 1 << 18     /* The caller is asked whether to stop after about so much work. */
};

static int64_t clamp(int64_t value, int64_t least, int64_t most) {
  return value < least ? least : value > most ? most : value;
}

IG_COLD void ig_divide(ig_step *step, const ig_kernel *kernel, const int64_t *sizes, int threads) {
  *step = (ig_step){.run = kernel->run};
  kernel->divide(sizes, threads, &step->work);
  int worthwhile = clamp(step->work.cost / MIN_THREAD_COST, 1, threads);
  if (worthwhile < threads) {
    step->work = (ig_work){0};
    kernel->divide(sizes, worthwhile, &step->work);
  }
  step->threads = clamp(step->work.units, 0, worthwhile);
  /* A long kernel runs in slices, each a whole number of rounds so that no thread waits. */
  int64_t slices = clamp(step->work.cost / worthwhile / IG_SLICE_COST, 0, INT32_MAX) + 1;
  int64_t round = worthwhile * MAX_CHUNKS;
  step->slice_units = (step->work.units / slices / round + 1) * round;
}

/* With no workspace the arena is NULL, to which C cannot add even 0. */
static void *scratch_of(const ig_call *call, const ig_step *step, int thread) {
  return (void *)((uintptr_t)call->run->arena + step->scratch_start + thread * step->scratch_bytes);
}

typedef struct {
  const ig_call *call;
  const ig_step *step;
  ig_share *shares;
  int64_t begin, units;
  int chunks; /* In each share. */
  ig_float_mode float_mode;
} job;

static int64_t chunk_start(const job *work, int64_t chunk) {
  int64_t chunks = work->step->threads * work->chunks;
  return work->begin + work->units / chunks * chunk + work->units % chunks * chunk / chunks;
}

/* A thread starts on the same share in every kernel, so it rereads what it wrote in the last.
   Then it takes what is left of the others. */
static void take_chunks(const job *work, int thread) {
  int threads = work->step->threads, chunks = work->chunks;
  void *scratch = scratch_of(work->call, work->step, thread);
  for (int visited = 0, share = thread; visited < threads; visited++) {
    atomic_int *next = &work->shares[share].next;
    /* Looking first spares the cache line of a share that is finished. */
    while (atomic_load_explicit(next, memory_order_relaxed) < chunks) {
      int chunk = atomic_fetch_add_explicit(next, 1, memory_order_relaxed);
      if (chunk >= chunks) break;
      int64_t begin = chunk_start(work, share * chunks + chunk);
      int64_t end = chunk_start(work, share * chunks + chunk + 1);
      if (begin < end && work->step->run(work->call, begin, end, scratch)) return;
    }
    if (++share == threads) share = 0;
  }
}

/* Results must not depend on which thread takes a chunk, so each takes on the caller's mode. */
static void take_part(void *argument, int thread) {
  const job *work = argument;
  ig_float_mode own = ig_get_float_mode();
  if (own != work->float_mode) ig_set_float_mode(work->float_mode);
  take_chunks(work, thread);
  if (own != work->float_mode) ig_set_float_mode(own);
}

__attribute__((noinline))
static int spread(ig_session *session, const ig_step *step, const ig_call *call, int64_t begin,
                  int64_t end) {
  int chunks = clamp(step->work.cost / step->threads / MIN_CHUNK_COST, 1, MAX_CHUNKS);
  job work = {call, step, session->shares, begin, end - begin, chunks, ig_get_float_mode()};
  for (int share = 0; share < step->threads; share++)
    atomic_store_explicit(&session->shares[share].next, 0, memory_order_relaxed);
  session->parallel_for(session->context, step->threads, take_part, &work);
  return atomic_load_explicit(&session->failed, memory_order_relaxed);
}

int ig_poll(ig_run *run) {
  ig_session *session = (ig_session *)run;
  session->unpolled_cost = 0;
  if (!session->should_stop || !session->should_stop(session->stop_context)) return 0;
  ig_call call = {.origin = "the run was interrupted", .run = run};
  return ig_fail(&call, IG_FAULT_STOPPED, INGOT_ERROR_RUN, 0);
}

/* Only the caller's thread may ask. The others learn the answer from it. */
int ig_poll_in_kernel(const ig_call *call) {
  ig_session *session = (ig_session *)call->run;
  if (atomic_load_explicit(&session->failed, memory_order_relaxed)) return 1;
  int is_caller = IG_IS_HOSTED ? session->caller == ig_this_thread() : session->threads == 1;
  return is_caller && ig_poll(call->run);
}

int ig_launch(ig_run *run, int kernel, void *const *operands, const char *origin) {
  ig_session *session = (ig_session *)run;
  const ig_step *step = &session->binding->steps[kernel];
  if (step->work.cost >= IG_SLICE_COST) session->caller = ig_this_thread();
  ig_call call = {operands, run->sizes, &step->work, origin, run};
  for (int64_t begin = 0, end; begin < step->work.units; begin = end) {
    session->unpolled_cost += step->work.cost > 0 ? step->work.cost : POLL_COST;
    if (session->unpolled_cost >= POLL_COST && ig_poll(run)) return 1;
    end = clamp(begin + step->slice_units, 0, step->work.units);
    if (step->threads == 1 ? step->run(&call, begin, end, scratch_of(&call, step, 0))
                           : spread(session, step, &call, begin, end))
      return 1;
  }
  return 0;
}

IG_COLD int ig_fail(const ig_call *call, ig_fault fault, int64_t value, int64_t limit) {
  ig_session *session = (ig_session *)call->run;
  /* The end of the parallel-for publishes these to the caller. */
  if (!atomic_exchange_explicit(&session->failed, 1, memory_order_relaxed)) {
    session->fault = fault;
    session->fault_value = value;
    session->fault_limit = limit;
    session->fault_origin = call->origin;
  }
  return 1;
}
