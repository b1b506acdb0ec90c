/* An ingot_parallel_for that runs on PyTorch's OpenMP threads.

   A parallel region ends by waiting for all its threads, which takes long on a busy machine. So a
   run has just one, in which the threads take tasks as those of core/pool.c do. */
#include <Python.h>

#include "openmp.h"

#ifdef _WIN32 /* PyTorch's OpenMP has none of these functions there. */
#define PARALLEL_FOR NULL
ig_team *ig_openmp_begin_run(void) { return NULL; }
void ig_openmp_end_run(ig_team *outer) { (void)outer; }
#else
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

/* The parallel-for's context, which _jit/openmp.py fills in from PyTorch's library. */
typedef struct {
  void (*start_region)(void (*member)(void *), void *argument, unsigned threads);
  void (*end_region)(void);
  int (*thread_number)(void);
  int (*torch_threads)(void); /* OpenMP's own default ignores what another thread has set. */
} openmp;

enum { IDLE, POSTED, RUNNING, DISMISSED };
enum { CACHE_LINE = 128, SPINS_PER_YIELD = 256, SPINS_BEFORE_NAPS = 256 * SPINS_PER_YIELD };

typedef struct {
  _Alignas(CACHE_LINE) atomic_int state;
  void (*task)(void *argument, int index);
  void *argument;
} member;

struct ig_team {
  const openmp *functions;
  int size;
  member members[]; /* The first is the caller. */
};

/* Of the run that this thread is in. A context cannot hold it, since concurrent runs share one. */
static _Thread_local ig_team *own_team;

static void wait_a_little(uint64_t spins) {
  if (spins > SPINS_BEFORE_NAPS) nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
  else if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static int claim(member *posted, int state) {
  return atomic_load_explicit(&posted->state, memory_order_relaxed) == POSTED &&
         atomic_compare_exchange_strong(&posted->state, &(int){POSTED}, state);
}

static void serve(void *argument) {
  ig_team *team = argument;
  int index = team->functions->thread_number();
  member *self = &team->members[index];
  for (uint64_t spins = 1; atomic_load(&self->state) != DISMISSED; wait_a_little(spins++))
    if (claim(self, RUNNING)) {
      self->task(self->argument, index);
      atomic_store_explicit(&self->state, IDLE, memory_order_release);
      spins = 1;
    }
}

/* Always starts all the threads, since OpenMP ends those that a smaller region leaves out. */
static ig_team *start_team(const openmp *functions) {
  int size = functions->torch_threads();
  ig_team *team = aligned_alloc(CACHE_LINE, sizeof *team + size * sizeof(member));
  if (!team) return NULL;
  team->functions = functions, team->size = size;
  for (int index = 0; index < size; index++) atomic_init(&team->members[index].state, IDLE);
  functions->start_region(serve, team, size);
  return team;
}

static void parallel_for(void *context, int count, void (*task)(void *, int), void *argument) {
  ig_team *team = own_team ? own_team : (own_team = start_team(context));
  int posted = !team ? 1 : count < team->size ? count : team->size;
  for (int index = 1; index < posted; index++) {
    member *helper = &team->members[index];
    helper->task = task, helper->argument = argument;
    atomic_store_explicit(&helper->state, POSTED, memory_order_release);
  }
  for (int index = 0; index < count; index++)
    if (index == 0 || index >= posted || claim(&team->members[index], IDLE)) task(argument, index);
  for (int index = 1; index < posted; index++)
    for (uint64_t spins = 1; atomic_load(&team->members[index].state) == RUNNING; spins++)
      wait_a_little(spins);
}
#define PARALLEL_FOR parallel_for

ig_team *ig_openmp_begin_run(void) {
  ig_team *outer = own_team;
  own_team = NULL;
  return outer;
}

void ig_openmp_end_run(ig_team *outer) {
  ig_team *team = own_team;
  own_team = outer;
  if (!team) return;
  for (int index = 1; index < team->size; index++)
    atomic_store(&team->members[index].state, DISMISSED);
  team->functions->end_region();
  free(team);
}
#endif

int ig_export_openmp(PyObject *module) {
  PyObject *address = PyLong_FromVoidPtr((void *)PARALLEL_FOR);
  int status = PyModule_AddObjectRef(module, "OPENMP_PARALLEL_FOR", address);
  Py_XDECREF(address);
  return status;
}
