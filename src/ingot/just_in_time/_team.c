/* A parallel-for on the OpenMP threads that PyTorch has. team.py finds the functions. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

typedef struct {
  void (*parallel)(void (*member)(void *), void *argument, unsigned threads, unsigned flags);
  int (*thread_number)(void);
  int (*thread_count)(void);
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
  work.functions->parallel(take_part, &work, 0, 0);
}

static PyObject *address(PyObject *module, PyObject *nothing) {
  (void)module, (void)nothing;
  return PyLong_FromVoidPtr((void *)parallel_for);
}

static PyMethodDef methods[] = {
    {"parallel_for", address, METH_NOARGS, "Gives the address of the parallel-for."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_team", .m_methods = methods};

PyMODINIT_FUNC PyInit__team(void) { return PyModuleDef_Init(&module); }
