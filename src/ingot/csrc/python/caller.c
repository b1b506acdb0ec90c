/* The class Caller, which runs one entry point of a model's library. */
#include <Python.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

/* Only the types of these functions are used. Python supplies their addresses. */
#define IG_PUBLIC(name) unlinked_##name
#include "../core/interface.h"
#include "openmp.h"

typedef __typeof__(IG_PUBLIC(output_shapes)) shapes_function;
typedef __typeof__(IG_PUBLIC(run)) run_function;
typedef __typeof__(IG_PUBLIC(run_sized)) run_sized_function;
typedef __typeof__(IG_PUBLIC(set_interrupt)) interrupt_function;

typedef struct {
  PyObject_HEAD
  PyObject *arguments; /* The constructor's. The objects below are borrowed from this tuple. */
  PyObject *take, *acquire, *give, *paused, *error_for, *ndarray, *empty, *trim, *output_dtypes;
  PyObject *data_ptr; /* The name of that method of tensors; owned. */
  shapes_function *output_shapes;
  run_function *run;
  run_sized_function *run_sized;     /* NULL unless the model has sizes from data. */
  interrupt_function *set_interrupt; /* NULL for a library of the first release. */
  const char *mutated;               /* A flag for each input. */
  int index, input_count, output_count, accepts_arrays, clears_outputs;
} caller;

enum { PORTS_ON_STACK = 16 };

/* Returns the dtype of a buffer of native, aligned numbers, or -1 if no port can have it. */
static int dtype_of(const Py_buffer *buffer) {
  if (!buffer->format[0] || buffer->format[1]) return -1;
  /* ingot_dtype lists the integers by width, unsigned and signed in turn. */
  int log2_bytes = buffer->itemsize == 8 ? 3 : buffer->itemsize / 2;
  switch (buffer->format[0]) {
    case 'e': return INGOT_FLOAT16;
    case 'f': return INGOT_FLOAT32;
    case 'd': return INGOT_FLOAT64;
    case '?': return INGOT_BOOL;
    case 'b': case 'h': case 'i': case 'l': case 'q': return INGOT_INT8 + 2 * log2_bytes;
    case 'B': case 'H': case 'I': case 'L': case 'Q': return INGOT_UINT8 + 2 * log2_bytes;
    default: return -1;
  }
}

/* Returns whether the array can be used without a copy, and never raises. The data outlives the
   buffer, since NumPy will not resize an array that Python still refers to. */
static int read_array(const caller *entry, int index, PyObject *array, ingot_tensor *tensor) {
  Py_buffer buffer;
  if ((PyObject *)Py_TYPE(array) != entry->ndarray) return 0;
  if (PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS_RO)) {
    PyErr_Clear();
    return 0;
  }
  tensor->data = buffer.buf;
  tensor->dtype = dtype_of(&buffer);
  tensor->rank = buffer.ndim;
  int usable = tensor->dtype >= 0 && buffer.ndim <= INGOT_MAX_RANK &&
               !(entry->mutated[index] && buffer.readonly) && PyBuffer_IsContiguous(&buffer, 'C');
  for (int axis = 0; usable && axis < buffer.ndim; axis++) tensor->shape[axis] = buffer.shape[axis];
  PyBuffer_Release(&buffer);
  return usable;
}

/* Reads (address, dtype, shape), and returns 0 on an exception. */
static int read_view(PyObject *view, ingot_tensor *tensor) {
  PyObject *shape = PyTuple_GetItem(view, 2);
  if (!shape) return 0;
  tensor->data = PyLong_AsVoidPtr(PyTuple_GetItem(view, 0));
  tensor->dtype = PyLong_AsLong(PyTuple_GetItem(view, 1));
  tensor->rank = PyTuple_Size(shape);
  for (int axis = 0; axis < tensor->rank && axis < INGOT_MAX_RANK; axis++)
    tensor->shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
  return !PyErr_Occurred();
}

static PyObject *shape_of(const ingot_tensor *tensor) {
  PyObject *shape = PyTuple_New(tensor->rank);
  for (int axis = 0; shape && axis < tensor->rank; axis++) {
    PyObject *length = PyLong_FromLongLong(tensor->shape[axis]);
    if (!length || PyTuple_SetItem(shape, axis, length)) Py_CLEAR(shape);
  }
  return shape;
}

static PyObject *new_array(const caller *entry, int index, PyObject *shape, void **data) {
  PyObject *dtype = PyTuple_GetItem(entry->output_dtypes, index);
  PyObject *array = PyObject_CallFunctionObjArgs(entry->empty, shape, dtype, NULL);
  Py_buffer buffer;
  if (!array || PyObject_GetBuffer(array, &buffer, PyBUF_WRITABLE)) {
    Py_XDECREF(array);
    return NULL;
  }
  *data = buffer.buf;
  PyBuffer_Release(&buffer);
  return array;
}

static PyObject *new_by_callback(PyObject *allocate, int index, PyObject *shape, void **data) {
  PyObject *pair = PyObject_CallFunction(allocate, "iO", index, shape);
  if (!pair) return NULL;
  PyObject *address = PyTuple_GetItem(pair, 1);
  if (address) *data = PyLong_AsVoidPtr(address);
  PyObject *output = PyErr_Occurred() ? NULL : Py_NewRef(PyTuple_GetItem(pair, 0));
  Py_DECREF(pair);
  return output;
}

static size_t bytes_of(const ingot_tensor *tensor) {
  static const int item_bytes[] = {
      [INGOT_BOOL] = 1,    [INGOT_UINT8] = 1,    [INGOT_INT8] = 1,    [INGOT_UINT16] = 2,
      [INGOT_INT16] = 2,   [INGOT_UINT32] = 4,   [INGOT_INT32] = 4,   [INGOT_UINT64] = 8,
      [INGOT_INT64] = 8,   [INGOT_FLOAT16] = 2,  [INGOT_BFLOAT16] = 2,
      [INGOT_FLOAT32] = 4, [INGOT_FLOAT64] = 8,
  };
  size_t bytes = item_bytes[tensor->dtype];
  for (int axis = 0; axis < tensor->rank; axis++) bytes *= tensor->shape[axis];
  return bytes;
}

static PyObject *new_outputs(const caller *entry, PyObject *allocate, ingot_tensor *outputs) {
  PyObject *results = PyTuple_New(entry->output_count);
  for (int i = 0; results && i < entry->output_count; i++) {
    PyObject *shape = shape_of(&outputs[i]), *output = NULL;
    if (shape) {
      output = allocate ? new_by_callback(allocate, i, shape, &outputs[i].data)
                        : new_array(entry, i, shape, &outputs[i].data);
      Py_DECREF(shape);
    }
    if (!output || PyTuple_SetItem(results, i, output)) Py_CLEAR(results);
    if (results && entry->clears_outputs && outputs[i].data)
      memset(outputs[i].data, 0, bytes_of(&outputs[i]));
  }
  return results;
}

static PyObject *raise_status(const caller *entry, int status, const ingot_error *error) {
  PyObject *raised = PyObject_CallFunction(entry->error_for, "iy", status, error->message);
  if (raised) PyErr_SetObject((PyObject *)Py_TYPE(raised), raised);
  Py_XDECREF(raised);
  return NULL;
}

/* Page faults on a large new tensor can take longer than filling it. NumPy gives the same advice
   for its own arrays. */
static void advise_huge_pages(const ingot_tensor *tensor) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = 2 << 20, bytes = bytes_of(tensor), data = (uintptr_t)tensor->data;
  uintptr_t start = (data + page - 1) & -page, end = (data + bytes) & -page;
  if (bytes >= 2 * page) madvise((void *)start, end - start, MADV_HUGEPAGE);
#else
  (void)tensor;
#endif
}

/* A thread that has given up the GIL for a run. */
typedef struct {
  PyThreadState *state;
  PyObject *paused;   /* See `Sessions.paused`. */
  int64_t last_check; /* In milliseconds; or 0 before the run's first poll. */
} detached_thread;

/* Raising the signal again would tell an event loop of it twice. */
static int call_handler_of_sigint(void) {
  PyObject *module = PyImport_ImportModule("signal"), *frame = (PyObject *)PyEval_GetFrame();
  PyObject *handler = module ? PyObject_CallMethod(module, "getsignal", "i", SIGINT) : NULL;
  PyObject *result =
      handler ? PyObject_CallFunction(handler, "iO", SIGINT, frame ? frame : Py_None) : NULL;
  int status = result ? 0 : -1;
  Py_XDECREF(module);
  Py_XDECREF(handler);
  Py_XDECREF(result);
  return status;
}

/* Enters this thread in `Sessions.paused`, and returns -1 on an exception. */
static int pause_call(PyObject *paused, PyObject *session) {
  PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
  int status = thread ? PyDict_SetItem(paused, thread, session) : -1;
  Py_XDECREF(thread);
  return status;
}

/* Runs pending signal handlers, and returns -1 if one raised. A model's state is half updated
   during a run, and a handler may want to use it, say to save it on SIGTERM. So for a model with
   state, only SIGINT makes handlers run before the run ends. */
static int run_handlers(PyObject *paused) {
  if (paused == Py_None) return PyErr_CheckSignals();
  if (!PyOS_InterruptOccurred()) return 0; /* This clears the signal. */
  int status = pause_call(paused, Py_None) ? -1 : call_handler_of_sigint();
  PyDict_Clear(paused);
  return status;
}

static int64_t milliseconds(void) {
#ifdef _WIN32
  return GetTickCount64();
#else
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000) + now.tv_nsec / 1000000;
#endif
}

/* The run's `should_stop`. It polls seldom, since taking the GIL may mean waiting for it. */
static int has_handler_raised(void *context) {
  enum { MILLISECONDS_BETWEEN_CHECKS = 100 };
  detached_thread *thread = context;
  int64_t now = milliseconds();
  if (!thread->last_check) thread->last_check = now;
  if (now - thread->last_check < MILLISECONDS_BETWEEN_CHECKS) return 0;
  thread->last_check = now;
  PyEval_RestoreThread(thread->state);
  int has_raised = run_handlers(thread->paused);
  thread->state = PyEval_SaveThread();
  return has_raised;
}

/* Runs without the GIL. It clears `*is_done` if the outputs turn out to need more room. */
static ingot_status run_detached(const caller *entry, void *session, ingot_tensor *ports,
                                 int *is_done, ingot_error *error) {
  ingot_tensor *outputs = ports + entry->input_count;
  detached_thread thread = {PyEval_SaveThread(), entry->paused, 0};
  if (entry->set_interrupt) entry->set_interrupt(session, has_handler_raised, &thread, NULL);
  *is_done = 1;
  ig_team *outer_team = ig_openmp_begin_run();
  ingot_status status =
      entry->run_sized ? entry->run_sized(session, entry->index, ports, entry->input_count, outputs,
                                          entry->output_count, is_done, error)
                       : entry->run(session, entry->index, ports, entry->input_count, outputs,
                                    entry->output_count, error);
  ig_openmp_end_run(outer_team);
  PyEval_RestoreThread(thread.state);
  return status;
}

/* Cuts each result down to its true shape. It takes over the reference to `results`. */
static PyObject *trimmed(const caller *entry, PyObject *results, const ingot_tensor *outputs) {
  for (int i = 0; results && i < entry->output_count; i++) {
    PyObject *shape = shape_of(&outputs[i]), *result = PyTuple_GetItem(results, i);
    result = shape ? PyObject_CallFunctionObjArgs(entry->trim, result, shape, NULL) : NULL;
    Py_XDECREF(shape);
    if (!result || PyTuple_SetItem(results, i, result)) Py_CLEAR(results);
  }
  return results;
}

/* Signal handlers can run within `allocate`. The state is whole then, so they may use it. */
static PyObject *outputs_in(const caller *entry, PyObject *session, PyObject *allocate,
                            ingot_tensor *outputs) {
  if (!allocate || entry->paused == Py_None) return new_outputs(entry, allocate, outputs);
  if (pause_call(entry->paused, session)) return NULL;
  PyObject *results = new_outputs(entry, allocate, outputs);
  PyDict_Clear(entry->paused);
  return results;
}

/* `ports` holds the inputs and then the outputs. `allocate` says who makes the outputs: it is a
   Python function, NULL for NumPy, or None if they exist already. NULL is returned for an exception
   or for a `*status` that is an error. */
static PyObject *run_in(const caller *entry, PyObject *session, ingot_tensor *ports,
                        PyObject *allocate, ingot_status *status, ingot_error *error) {
  ingot_tensor *outputs = ports + entry->input_count;
  void *address = PyLong_AsVoidPtr(session);
  int has_outputs = allocate == Py_None, is_done = 0;
  *status = has_outputs ? INGOT_OK
                        : entry->output_shapes(address, entry->index, ports, entry->input_count,
                                               outputs, entry->output_count, error);
  while (!*status) {
    PyObject *results =
        has_outputs ? Py_NewRef(Py_None) : outputs_in(entry, session, allocate, outputs);
    if (!results) return NULL;
    for (int i = 0; allocate && !entry->run_sized && i < entry->output_count; i++)
      advise_huge_pages(&outputs[i]);
    *status = run_detached(entry, address, ports, &is_done, error);
    if (!*status && is_done) return results;
    Py_DECREF(results);
  }
  return NULL;
}

/* Borrows a session for the run, as the docstring of `Sessions` describes. It is given back before
   any more Python runs, since the handlers that have waited then run too. */
static PyObject *run_in_session(const caller *entry, ingot_tensor *ports, PyObject *allocate) {
  PyObject *session = PyObject_CallNoArgs(entry->take);
  if (!session) {
    PyErr_Clear();
    if (!(session = PyObject_CallNoArgs(entry->acquire))) return NULL;
  }
  ingot_status status;
  ingot_error error;
  PyObject *results = run_in(entry, session, ports, allocate, &status, &error);

  PyObject *type, *value, *traceback;
  if (!results) PyErr_Fetch(&type, &value, &traceback);
  PyObject *given = PyObject_CallFunctionObjArgs(entry->give, session, NULL);
  if (!results)
    PyErr_Restore(type, value, traceback);
  else if (!given)
    Py_CLEAR(results);
  Py_XDECREF(given);
  Py_DECREF(session);
  if (!results) return PyErr_Occurred() ? NULL : raise_status(entry, status, &error);
  int has_spare_room = entry->run_sized && allocate != Py_None;
  return has_spare_room ? trimmed(entry, results, ports + entry->input_count) : results;
}

/* With `allocate`, the inputs are views. With NULL they may be anything, and the result is None
   unless all are dense NumPy arrays. */
static PyObject *call(const caller *entry, PyObject *inputs, PyObject *allocate) {
  if (PyTuple_Size(inputs) != entry->input_count)
    return PyErr_Format(PyExc_TypeError, "expected a tuple of %d inputs", entry->input_count);
  ingot_tensor on_stack[PORTS_ON_STACK], *tensors = on_stack;
  int port_count = entry->input_count + entry->output_count;
  if (port_count > PORTS_ON_STACK && !(tensors = PyMem_Malloc(port_count * sizeof *tensors)))
    return PyErr_NoMemory();

  int readable = 1;
  for (int i = 0; readable && i < entry->input_count; i++) {
    PyObject *input = PyTuple_GetItem(inputs, i);
    readable = allocate ? read_view(input, &tensors[i]) : read_array(entry, i, input, &tensors[i]);
  }
  PyObject *results = NULL;
  if (readable)
    results = run_in_session(entry, tensors, allocate);
  else if (!allocate)
    results = Py_NewRef(Py_None);
  if (tensors != on_stack) PyMem_Free(tensors);
  return results;
}

static PyObject *on_arrays(PyObject *self, PyObject *arrays) {
  const caller *entry = (caller *)self;
  return entry->accepts_arrays ? call(entry, arrays, NULL) : Py_NewRef(Py_None);
}

static PyObject *on_views(PyObject *self, PyObject *arguments) {
  PyObject *views, *allocate;
  if (!PyArg_UnpackTuple(arguments, "on_views", 2, 2, &views, &allocate)) return NULL;
  return call((caller *)self, views, allocate);
}

/* Sets the data of each port, and returns 0 on an exception. */
static int read_addresses(const caller *entry, PyObject *tensors, ingot_tensor *ports) {
  for (int i = 0; i < entry->input_count + entry->output_count; i++) {
    PyObject *tensor = PyTuple_GetItem(tensors, i);
    if (!tensor) return 0;
    if (tensor == Py_None) continue;
    PyObject *address = PyObject_CallMethodObjArgs(tensor, entry->data_ptr, NULL);
    if (!address) return 0;
    ports[i].data = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
  }
  return !PyErr_Occurred();
}

static PyObject *on_tensors(PyObject *self, PyObject *arguments) {
  const caller *entry = (caller *)self;
  PyObject *description, *tensors;
  if (!PyArg_UnpackTuple(arguments, "on_tensors", 2, 2, &description, &tensors)) return NULL;
  ingot_tensor on_stack[PORTS_ON_STACK], *ports = on_stack;
  size_t bytes = (entry->input_count + entry->output_count) * sizeof *ports;
  if ((size_t)PyBytes_Size(description) != bytes)
    return PyErr_Format(PyExc_TypeError, "expected a description of %zu bytes", bytes);
  if (bytes > sizeof on_stack && !(ports = PyMem_Malloc(bytes))) return PyErr_NoMemory();
  memcpy(ports, PyBytes_AsString(description), bytes);
  PyObject *result =
      read_addresses(entry, tensors, ports) ? run_in_session(entry, ports, Py_None) : NULL;
  if (ports != on_stack) PyMem_Free(ports);
  return result;
}

/* The function that `with_fast_path` makes. `closure` is (caller, arity, make_result, general). */
static PyObject *try_arrays_first(PyObject *closure, PyObject *args, PyObject *keywords) {
  enum { CALLER, ARITY, MAKE_RESULT, GENERAL };
  if ((!keywords || !PyDict_Size(keywords)) &&
      PyTuple_Size(args) == PyLong_AsSsize_t(PyTuple_GetItem(closure, ARITY))) {
    PyObject *outputs = on_arrays(PyTuple_GetItem(closure, CALLER), args);
    if (!outputs) return NULL;
    if (outputs != Py_None) {
      PyObject *make_result = PyTuple_GetItem(closure, MAKE_RESULT);
      PyObject *result = PyObject_CallFunctionObjArgs(make_result, outputs, NULL);
      Py_DECREF(outputs);
      return result;
    }
    Py_DECREF(outputs);
  }
  return PyObject_Call(PyTuple_GetItem(closure, GENERAL), args, keywords);
}

static PyObject *with_fast_path(PyObject *self, PyObject *arguments) {
  static PyMethodDef definition = {
      "entry_point", (PyCFunction)(void (*)(void))try_arrays_first, METH_VARARGS | METH_KEYWORDS,
      "Runs an entry point of an ingot.Model."};
  PyObject *arity, *make_result, *general;
  if (!PyArg_ParseTuple(arguments, "OOO", &arity, &make_result, &general)) return NULL;
  PyObject *closure = PyTuple_Pack(4, self, arity, make_result, general);
  PyObject *function = closure ? PyCFunction_New(&definition, closure) : NULL;
  Py_XDECREF(closure);
  return function;
}

static int initialize(caller *self, PyObject *arguments) {
  unsigned long long output_shapes, run, run_sized, set_interrupt;
  PyObject *mutated;
  self->arguments = Py_NewRef(arguments);
  if (!PyArg_ParseTuple(arguments, "iKKKKOOOOOOOOSO!pp", &self->index, &output_shapes, &run,
                        &run_sized, &set_interrupt, &self->take, &self->acquire, &self->give,
                        &self->paused, &self->error_for, &self->ndarray, &self->empty, &self->trim,
                        &mutated, &PyTuple_Type, &self->output_dtypes, &self->accepts_arrays,
                        &self->clears_outputs))
    return 0;
  self->output_shapes = (shapes_function *)(uintptr_t)output_shapes;
  self->run = (run_function *)(uintptr_t)run;
  self->run_sized = (run_sized_function *)(uintptr_t)run_sized;
  self->set_interrupt = (interrupt_function *)(uintptr_t)set_interrupt;
  self->mutated = PyBytes_AsString(mutated);
  self->input_count = PyBytes_Size(mutated);
  self->output_count = PyTuple_Size(self->output_dtypes);
  self->data_ptr = PyUnicode_InternFromString("data_ptr");
  return self->data_ptr != NULL;
}

static PyObject *new_caller(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  (void)keywords;
  PyObject *self = PyType_GenericAlloc(type, 0);
  if (self && !initialize((caller *)self, arguments)) Py_CLEAR(self);
  return self;
}

static void delete_caller(caller *self) {
  PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
  Py_DECREF(self->arguments);
  Py_XDECREF(self->data_ptr);
  PyObject_Free(self);
  Py_DECREF(type);
}

int ig_export_caller(PyObject *module) {
  static PyMethodDef methods[] = {
      {"on_arrays", on_arrays, METH_O, NULL},
      {"on_views", on_views, METH_VARARGS, NULL},
      {"on_tensors", on_tensors, METH_VARARGS, NULL},
      {"with_fast_path", with_fast_path, METH_VARARGS, NULL},
      {NULL, NULL, 0, NULL},
  };
  PyType_Slot slots[] = {
      {Py_tp_new, new_caller}, {Py_tp_dealloc, delete_caller}, {Py_tp_methods, methods}, {0, NULL}};
  PyType_Spec spec = {"ingot._native.Caller", sizeof(caller), 0, Py_TPFLAGS_DEFAULT, slots};
  PyObject *type = PyType_FromSpec(&spec);
  int status = PyModule_AddObjectRef(module, "Caller", type);
  Py_XDECREF(type);
  return status;
}
