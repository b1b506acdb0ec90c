/* An ingot_parallel_for that runs on PyTorch's OpenMP threads. */
#include <Python.h>

/* The parallel-for's context, which _jit/openmp.py fills in from PyTorch's library. */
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

static void run_share(void *argument) {
  const job *work = argument;
  int step = work->functions->thread_count();
  for (int index = work->functions->thread_number(); index < work->count; index += step)
    work->task(work->argument, index);
}

/* Always starts the whole team, since OpenMP ends the threads that a smaller team leaves out. */
static void parallel_for(void *context, int count, void (*task)(void *, int), void *argument) {
  job work = {context, count, task, argument};
  work.functions->parallel(run_share, &work, work.functions->torch_threads(), 0);
}

int ig_export_openmp(PyObject *module) {
  PyObject *address = PyLong_FromVoidPtr((void *)parallel_for);
  int status = PyModule_AddObjectRef(module, "OPENMP_PARALLEL_FOR", address);
  Py_XDECREF(address);
  return status;
}
