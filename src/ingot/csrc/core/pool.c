/* The thread pool: a parallel-for whose workers spin briefly and then sleep. */
#include "runtime.h"

#if IG_IS_HOSTED
#include "pool_system.h"

/* A worker spins for a few hundred microseconds, which bridges the serial kernels of a run and
   the gap between runs. It yields meanwhile, in case its core is wanted. */
enum { SPINS_PER_YIELD = 256, SPINS_BEFORE_SLEEP = 64 * SPINS_PER_YIELD };

/* The caller sets a worker to POSTED. Whoever wins the next transition runs the task: the worker
   (RUNNING) or the caller (IDLE). So nobody waits for a worker that has not started. */
enum { IDLE, ASLEEP, POSTED, RUNNING, STOPPED };

typedef struct pool pool;

typedef struct {
  _Alignas(IG_CACHE_LINE) atomic_int state;
  ingot_task *task;
  void *argument;
  pool *owner;
  ig_thread thread;
} worker;

struct pool {
  atomic_int busy;
  int worker_count, wanted_count;
  long process;
  ig_monitor monitor;
  worker workers[]; /* Worker i does index i + 1; index 0 is the caller's. */
};

static void spin_pause(unsigned spins) {
  if (spins % SPINS_PER_YIELD == 0) ig_yield();
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static int transition(worker *self, int from, int to) {
  return atomic_compare_exchange_strong(&self->state, &from, to);
}

IG_COLD static void sleep_until_posted(worker *self) {
  ig_lock(&self->owner->monitor);
  transition(self, IDLE, ASLEEP);
  while (atomic_load(&self->state) == ASLEEP) ig_wait(&self->owner->monitor);
  ig_unlock(&self->owner->monitor);
}

/* A forked child has none of the workers, and the monitor is in whatever state the fork found it.
   There the caller takes back each task that it posts. */
IG_COLD static int is_forked(const pool *self) { return self->process != (long)ig_process_id(); }

IG_COLD static void wake_all(pool *self) {
  /* Once the lock is free, a worker that was falling asleep is waiting for the signal. */
  ig_lock(&self->monitor);
  ig_unlock(&self->monitor);
  ig_wake_all(&self->monitor);
}

static IG_THREAD_FUNCTION(worker_main, argument) {
  worker *self = argument;
  int index = self - self->owner->workers + 1;
  for (unsigned spins = 1;; spins++) {
    int state = atomic_load_explicit(&self->state, memory_order_relaxed);
    if (state == STOPPED) return 0;
    if (state == POSTED) {
      if (transition(self, POSTED, RUNNING)) {
        self->task(self->argument, index);
        atomic_store_explicit(&self->state, IDLE, memory_order_release);
      }
      spins = 0;
    } else if (spins < SPINS_BEFORE_SLEEP) {
      spin_pause(spins);
    } else {
      sleep_until_posted(self);
      spins = 0;
    }
  }
}

void IG_PUBLIC(pool_run)(void *context, int count, ingot_task *task, void *argument) {
  pool *self = context;
  /* If another caller is using the workers, this one works alone. */
  int acquired = count > 1 && !atomic_exchange_explicit(&self->busy, 1, memory_order_acquire);
  int helpers = !acquired ? 0 : count - 1 < self->worker_count ? count - 1 : self->worker_count;
  int asleep = 0;
  for (worker *helper = self->workers; helper < self->workers + helpers; helper++) {
    helper->task = task;
    helper->argument = argument;
    asleep |= atomic_exchange(&helper->state, POSTED) == ASLEEP;
  }
  if (asleep && !is_forked(self)) wake_all(self);

  if (count > 0) task(argument, 0);
  for (int index = helpers + 1; index < count; index++) task(argument, index);
  for (int i = 0; i < helpers; i++) {
    worker *helper = &self->workers[i];
    if (atomic_load_explicit(&helper->state, memory_order_relaxed) == POSTED &&
        transition(helper, POSTED, IDLE))
      task(argument, i + 1);
  }
  for (worker *helper = self->workers; helper < self->workers + helpers; helper++)
    for (unsigned spins = 1; atomic_load(&helper->state) == RUNNING; spins++) spin_pause(spins);
  if (acquired) atomic_store_explicit(&self->busy, 0, memory_order_release);
}

uintptr_t ig_this_thread(void) { return (uintptr_t)ig_thread_id(); }

/* Returns 0, or the errno of the worker that could not start. */
IG_COLD static int start_workers(void *argument) {
  pool *self = argument;
  int cause = 0;
  while (!cause && self->worker_count < self->wanted_count) {
    worker *next = &self->workers[self->worker_count];
    *next = (worker){.state = IDLE, .owner = self};
    cause = ig_start_thread(&next->thread, worker_main, next);
    self->worker_count += !cause;
  }
  return cause;
}

IG_COLD ingot_status IG_PUBLIC(pool_create)(int threads, void **result, ingot_error *error) {
  if (!result) return ig_null_argument(error);
  *result = NULL;
  if (!threads) threads = IG_PUBLIC(default_threads)();
  if (threads < 1 || threads > IG_MAX_THREADS)
    return ig_report(error, INGOT_ERROR_USAGE, "threads is %d, expected 1 to %d", threads,
                     IG_MAX_THREADS);
  pool *self = ig_allocate(sizeof(pool) + (threads - 1) * sizeof(worker));
  if (!self) return ig_report(error, INGOT_ERROR_MEMORY, "out of memory");
  *self =
      (pool){.wanted_count = threads - 1, .process = ig_process_id(), .monitor = IG_NEW_MONITOR};
  int cause = ig_with_all_processors(start_workers, self);
  if (cause) {
    IG_PUBLIC(pool_destroy)(self);
    return ig_report(error, INGOT_ERROR_MEMORY, "cannot start %d threads: %s", threads,
                     strerror(cause));
  }
  *result = self;
  return INGOT_OK;
}

IG_COLD void IG_PUBLIC(pool_destroy)(void *context) {
  pool *self = context;
  if (!self) return;
  if (!is_forked(self)) {
    for (int i = 0; i < self->worker_count; i++) atomic_store(&self->workers[i].state, STOPPED);
    wake_all(self);
    for (int i = 0; i < self->worker_count; i++) ig_join(self->workers[i].thread);
    ig_destroy_monitor(&self->monitor);
  }
  ig_release(self);
}

#else /* Without threads, the caller does all the work. */

uintptr_t ig_this_thread(void) { return 0; }

ingot_status IG_PUBLIC(pool_create)(int threads, void **result, ingot_error *error) {
  (void)threads;
  if (!result) return ig_null_argument(error);
  *result = NULL;
  return INGOT_OK;
}

void IG_PUBLIC(pool_run)(void *context, int count, ingot_task *task, void *argument) {
  (void)context;
  for (int index = 0; index < count; index++) task(argument, index);
}

void IG_PUBLIC(pool_destroy)(void *context) { (void)context; }

#endif
