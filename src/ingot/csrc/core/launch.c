/* Runs one kernel: on the calling thread if it is cheap, or else across the session's threads. */
#include "runtime.h"

#include "float_mode.h"

enum {
  MIN_THREAD_COST = 4000, /* The cycles of work that repay handing it to one more thread. */
  /* A cheaper kernel runs alone if the one before did, since one core then has its operands. */
  SURE_PARALLEL_COST = 14000,
  MIN_CHUNK_COST = 16000, /* Chunks even out the threads, but each repeats a kernel's setup. */
  MAX_CHUNKS = 4,         /* In one thread's share. */
  POLL_COST = 1 << 18     /* `should_stop` is polled after about this many cycles. */
};

static int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

IG_COLD void ig_divide(ig_step *step, const ig_kernel *kernel, const int64_t *sizes, ig_cpu cpu) {
  *step = (ig_step){.run = kernel->run};
  kernel->divide(sizes, &cpu, &step->work);
  int useful_threads = clamp(step->work.cost / MIN_THREAD_COST, 1, cpu.threads);
  if (useful_threads < cpu.threads) {
    step->work = (ig_work){0};
    cpu.threads = useful_threads;
    kernel->divide(sizes, &cpu, &step->work);
  }
  step->threads = clamp(step->work.units, 0, useful_threads);
  /* A long kernel runs in slices, between which it can be interrupted. Each slice has the same
     number of chunks for every thread, so that none waits. */
  int64_t slices = clamp(step->work.cost / useful_threads / IG_SLICE_COST, 0, INT32_MAX) + 1;
  int64_t round = useful_threads * MAX_CHUNKS;
  step->slice_units = (step->work.units / slices / round + 1) * round;
}

/* Adds as integers: with no workspace the arena is NULL, to which C cannot add even 0. */
static void *scratch_of(const ig_call *call, const ig_step *step, int thread) {
  return (void *)((uintptr_t)call->run->arena + step->scratch_start + thread * step->scratch_bytes);
}

typedef struct {
  const ig_call *call;
  const ig_step *step;
  ig_share *shares;
  int64_t begin, units;
  int chunks; /* The number in each thread's share. */
  ig_float_mode float_mode;
} job;

static int64_t chunk_start(const job *work, int64_t chunk) {
  int64_t chunks = work->step->threads * work->chunks;
  return work->begin + work->units / chunks * chunk + work->units % chunks * chunk / chunks;
}

/* Work stealing. A thread starts on the same share in every kernel, so that it rereads from its own
   cache what it last wrote. Then it takes the chunks that are left in the other shares. */
static void run_chunks(const job *work, int thread) {
  int threads = work->step->threads, chunks = work->chunks;
  void *scratch = scratch_of(work->call, work->step, thread);
  ig_call call = *work->call;
  int64_t done_until = -1;
  for (int visited = 0, share = thread; visited < threads; visited++) {
    atomic_int *next = &work->shares[share].next;
    /* Loading first avoids contending for the cache line of a finished share. */
    while (atomic_load_explicit(next, memory_order_relaxed) < chunks) {
      int chunk = atomic_fetch_add_explicit(next, 1, memory_order_relaxed);
      if (chunk >= chunks) break;
      int64_t begin = chunk_start(work, share * chunks + chunk);
      int64_t end = chunk_start(work, share * chunks + chunk + 1);
      if (begin == end) continue;
      call.resumes = begin == done_until;
      if (work->step->run(&call, begin, end, scratch)) return;
      done_until = end;
    }
    if (++share == threads) share = 0;
  }
}

/* One thread's task. It adopts the caller's floating-point mode, so that results do not depend on
   which thread takes a chunk. */
static void thread_task(void *argument, int thread) {
  const job *work = argument;
  ig_float_mode own = ig_get_float_mode();
  if (own != work->float_mode) ig_set_float_mode(work->float_mode);
  run_chunks(work, thread);
  if (own != work->float_mode) ig_set_float_mode(own);
}

__attribute__((noinline))
static int run_in_parallel(ig_session *session, const ig_step *step, const ig_call *call,
                           int64_t begin, int64_t end) {
  int chunks = clamp(step->work.cost / step->threads / MIN_CHUNK_COST, 1, MAX_CHUNKS);
  job work = {call, step, session->shares, begin, end - begin, chunks, ig_get_float_mode()};
  for (int share = 0; share < step->threads; share++)
    atomic_store_explicit(&session->shares[share].next, 0, memory_order_relaxed);
  session->parallel_for(session->context, step->threads, thread_task, &work);
  return atomic_load_explicit(&session->failed, memory_order_relaxed);
}

int ig_poll(ig_run *run) {
  ig_session *session = (ig_session *)run;
  session->unpolled_cost = 0;
  if (!session->should_stop || !session->should_stop(session->stop_context)) return 0;
  return ig_stop(run, INGOT_ERROR_RUN, "the run was interrupted");
}

/* Only the caller's thread may call `should_stop`. The others see the answer in `failed`. */
int ig_poll_in_kernel(const ig_call *call) {
  ig_session *session = (ig_session *)call->run;
  if (atomic_load_explicit(&session->failed, memory_order_relaxed)) return 1;
  int is_caller = IG_IS_HOSTED ? session->caller == ig_this_thread() : session->cpu.threads == 1;
  return is_caller && ig_poll(call->run);
}

int ig_launch(ig_run *run, int kernel, void *const *operands, const char *origin) {
  ig_session *session = (ig_session *)run;
  const ig_step *step = &session->binding->steps[kernel];
  if (step->work.cost >= IG_SLICE_COST) session->caller = ig_this_thread();
  ig_call call = {operands, run->sizes, &step->work, origin, run, 0, NULL};
  int is_worth_it = session->was_parallel || step->work.cost >= SURE_PARALLEL_COST;
  int is_parallel = session->was_parallel = step->threads > 1 && is_worth_it;
  for (int64_t begin = 0, end; begin < step->work.units; begin = end) {
    session->unpolled_cost += step->work.cost > 0 ? step->work.cost : POLL_COST;
    if (session->unpolled_cost >= POLL_COST && ig_poll(run)) return 1;
    end = clamp(begin + step->slice_units, 0, step->work.units);
    if (is_parallel ? run_in_parallel(session, step, &call, begin, end)
                    : step->run(&call, begin, end, scratch_of(&call, step, 0)))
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
