/* A parallel-for on the OpenMP threads that PyTorch has. team.py finds the functions. */
#include "../runtime/extension.h"

typedef struct {
  void (*parallel)(void (*member)(void *), void *argument, unsigned threads, unsigned flags);
  int (*thread_number)(void);
  int (*thread_count)(void);
  int (*torch_threads)(void); /* OpenMP's own default ignores what another thread has set. */
} openmp;

typedef struct {
  const openmp *functions;
  int count;
  void (*task)(void *argument, int index);
  void *argument;
} job;

static void take_part(void *argument) {
  const job *work = argument;
  int step = work->functions->thread_count();
  for (int index = work->functions->thread_number(); index < work->count; index += step)
    work->task(work->argument, index);
}

/* It always calls the whole team, since OpenMP ends the threads that a smaller one leaves out. */
static void parallel_for(void *context, int count, void (*task)(void *, int), void *argument) {
  job work = {context, count, task, argument};
  work.functions->parallel(take_part, &work, work.functions->torch_threads(), 0);
}

static PyObject *address(PyObject *module, PyObject *nothing) {
  (void)module, (void)nothing;
  return PyLong_FromVoidPtr((void *)parallel_for);
}

static PyMethodDef methods[] = {
    {"parallel_for", address, METH_NOARGS, "Gives the address of the parallel-for."},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__team(void) { return define_module("_team", methods); }
