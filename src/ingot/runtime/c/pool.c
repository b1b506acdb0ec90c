/* The thread pool: a parallel-for whose workers spin briefly and then sleep. */
#include "runtime.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A worker spins for a few hundred microseconds, which bridges the serial kernels of a run and
   the gap between runs. It yields meanwhile, in case its core is wanted. */
enum { SPINS_PER_YIELD = 256, SPINS_BEFORE_SLEEP = 64 * SPINS_PER_YIELD };

/* The caller moves a worker to POSTED. Whoever moves it on from there runs the task: the worker,
   to RUNNING, or the caller, back to IDLE. So nobody waits for a worker that has not started. */
enum { IDLE, ASLEEP, POSTED, RUNNING, STOPPED };

typedef struct pool pool;

typedef struct {
  _Alignas(IG_CACHE_LINE) atomic_int state;
  ingot_task *task;
  void *argument;
  pool *owner;
  pthread_t thread;
} worker;

struct pool {
  atomic_int busy;
  int worker_count;
  pthread_mutex_t lock;
  pthread_cond_t wake;
  worker workers[]; /* Worker i does index i + 1; index 0 is the caller's. */
};

static void relax(unsigned spins) {
  if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static int move(worker *self, int from, int to) {
  return atomic_compare_exchange_strong(&self->state, &from, to);
}

IG_COLD static void sleep_until_posted(worker *self) {
  pthread_mutex_lock(&self->owner->lock);
  move(self, IDLE, ASLEEP);
  while (atomic_load(&self->state) == ASLEEP)
    pthread_cond_wait(&self->owner->wake, &self->owner->lock);
  pthread_mutex_unlock(&self->owner->lock);
}

IG_COLD static void wake_all(pool *self) {
  /* Once the lock is free, a worker that was falling asleep is waiting for the signal. */
  pthread_mutex_lock(&self->lock);
  pthread_mutex_unlock(&self->lock);
  pthread_cond_broadcast(&self->wake);
}

static void *serve(void *argument) {
  worker *self = argument;
  int index = self - self->owner->workers + 1;
  for (unsigned spins = 1;; spins++) {
    int state = atomic_load_explicit(&self->state, memory_order_relaxed);
    if (state == STOPPED) return NULL;
    if (state == POSTED) {
      if (move(self, POSTED, RUNNING)) {
        self->task(self->argument, index);
        atomic_store_explicit(&self->state, IDLE, memory_order_release);
      }
      spins = 0;
    } else if (spins < SPINS_BEFORE_SLEEP) {
      relax(spins);
    } else {
      sleep_until_posted(self);
      spins = 0;
    }
  }
}

void IG_PUBLIC(pool_run)(void *context, int count, ingot_task *task, void *argument) {
  pool *self = context;
  /* While another caller has the workers, this one works alone. */
  int acquired = count > 1 && !atomic_exchange_explicit(&self->busy, 1, memory_order_acquire);
  int helpers = !acquired ? 0 : count - 1 < self->worker_count ? count - 1 : self->worker_count;
  int asleep = 0;
  for (worker *helper = self->workers; helper < self->workers + helpers; helper++) {
    helper->task = task;
    helper->argument = argument;
    asleep |= atomic_exchange(&helper->state, POSTED) == ASLEEP;
  }
  if (asleep) wake_all(self);

  if (count > 0) task(argument, 0);
  for (int index = helpers + 1; index < count; index++) task(argument, index);
  for (int i = 0; i < helpers; i++) {
    worker *helper = &self->workers[i];
    if (atomic_load_explicit(&helper->state, memory_order_relaxed) == POSTED &&
        move(helper, POSTED, IDLE))
      task(argument, i + 1);
  }
  for (worker *helper = self->workers; helper < self->workers + helpers; helper++)
    for (unsigned spins = 1; atomic_load(&helper->state) == RUNNING; spins++) relax(spins);
  if (acquired) atomic_store_explicit(&self->busy, 0, memory_order_release);
}

IG_COLD ingot_status IG_PUBLIC(pool_create)(int threads, void **result, ingot_error *error) {
  if (!result) return ig_null_argument(error);
  *result = NULL;
  if (!threads) threads = IG_PUBLIC(default_threads)();
  if (threads < 1 || threads > IG_MAX_THREADS)
    return ig_report(error, INGOT_ERROR_USAGE, "threads is %d, expected 1 to %d", threads,
                     IG_MAX_THREADS);
  void *memory;
  if (posix_memalign(&memory, IG_CACHE_LINE, sizeof(pool) + (threads - 1) * sizeof(worker)))
    return ig_report(error, INGOT_ERROR_MEMORY, "out of memory");
  pool *self = memory;
  *self = (pool){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

  /* Workers inherit this mask, so that the program's signals go to the program's threads. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int cause = 0;
  while (!cause && self->worker_count < threads - 1) {
    worker *next = &self->workers[self->worker_count];
    *next = (worker){.state = IDLE, .owner = self};
    cause = pthread_create(&next->thread, NULL, serve, next);
    self->worker_count += !cause;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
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
  for (int i = 0; i < self->worker_count; i++) atomic_store(&self->workers[i].state, STOPPED);
  wake_all(self);
  for (int i = 0; i < self->worker_count; i++) pthread_join(self->workers[i].thread, NULL);
  pthread_cond_destroy(&self->wake);
  pthread_mutex_destroy(&self->lock);
  free(self);
}

#ifdef __linux__
/* Reads up to two numbers from a file, and returns how many it found. */
IG_COLD static int read_numbers(const char *folder, const char *name, long *first, long *second) {
  char path[640];
  snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  int found = fscanf(file, "%ld %ld", first, second);
  fclose(file);
  return found;
}

IG_COLD static long within_quota(long processors, long quota, long period) {
  if (quota <= 0 || period <= 0) return processors;
  long allowed = (quota + period - 1) / period;
  return allowed < processors ? allowed : processors;
}

IG_COLD static long within_cgroup(long processors) {
  long quota, period, unused;
  if (read_numbers("/cpu", "cpu.cfs_quota_us", &quota, &unused) == 1 &&
      read_numbers("/cpu", "cpu.cfs_period_us", &period, &unused) == 1)
    return within_quota(processors, quota, period);

  /* In version 2, the process's group and each one above it can set a quota. */
  char line[512], group[512] = "";
  FILE *file = fopen("/proc/self/cgroup", "re");
  while (file && fgets(line, sizeof line, file)) sscanf(line, "0::%511[^\n]", group);
  if (file) fclose(file);
  for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
    *end = 0;
    if (read_numbers(group, "cpu.max", &quota, &period) == 2)
      processors = within_quota(processors, quota, period);
  }
  return processors;
}
#endif

IG_COLD int IG_PUBLIC(default_threads)(void) {
  long processors = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) processors = CPU_COUNT(&allowed);
  processors = within_cgroup(processors);
#endif
  return processors < 1 ? 1 : processors > IG_MAX_THREADS ? IG_MAX_THREADS : processors;
}
