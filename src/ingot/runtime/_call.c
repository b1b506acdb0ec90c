/* The fast way from Python into a model's library. calls.py has the same in ctypes.

   It uses Python's stable ABI, and reaches NumPy only through the buffer protocol and
   numpy.empty, so one build serves every later version of both. */
#include <Python.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#define IG_PUBLIC(name) unlinked_##name
#include "../csrc/core/interface.h"
#include "extension.h"

typedef __typeof__(IG_PUBLIC(output_shapes)) shapes_function;
typedef __typeof__(IG_PUBLIC(run)) run_function;
typedef __typeof__(IG_PUBLIC(set_interrupt)) interrupt_function;

/* The fields of the tuple that describes an entry point. calls.py makes it. */
enum {
  ENTRY, SHAPES_ADDRESS, RUN_ADDRESS, INTERRUPT_ADDRESS, TAKE, ACQUIRE, GIVE, PAUSED,
  ERROR_FOR, NDARRAY, EMPTY, MUTATED, OUTPUT_DTYPES, FIELD_COUNT
};

/* That tuple, unpacked. Its objects are borrowed from `owner`. */
typedef struct {
  PyObject *owner;
  PyObject *field[FIELD_COUNT];
  shapes_function *output_shapes;
  run_function *run;
  interrupt_function *set_interrupt; /* NULL for a library of the first release. */
  const char *mutated;
  PyObject *data_ptr; /* The name of that method. */
  int index, input_count, output_count;
} entry_point;

enum { PORTS_ON_STACK = 16 };

static void release_entry_point(PyObject *capsule) {
  entry_point *entry = PyCapsule_GetPointer(capsule, NULL);
  Py_DECREF(entry->owner);
  Py_XDECREF(entry->data_ptr);
  PyMem_Free(entry);
}

/* Gives -1 for anything but one native, aligned number of a type that a port can have. */
static int dtype_of(const Py_buffer *buffer) {
  if (!buffer->format[0] || buffer->format[1]) return -1;
  int wider = buffer->itemsize == 8 ? 3 : buffer->itemsize / 2;
  switch (buffer->format[0]) {
    case 'e': return INGOT_FLOAT16;
    case 'f': return INGOT_FLOAT32;
    case 'd': return INGOT_FLOAT64;
    case '?': return INGOT_BOOL;
    case 'b': case 'h': case 'i': case 'l': case 'q': return INGOT_INT8 + 2 * wider;
    case 'B': case 'H': case 'I': case 'L': case 'Q': return INGOT_UINT8 + 2 * wider;
    default: return -1;
  }
}

/* Returns whether the array can be used as it is, and never raises. The data outlives the
   buffer, since NumPy will not resize an array that the caller still refers to. */
static int read_array(const entry_point *entry, int index, PyObject *array, ingot_tensor *tensor) {
  Py_buffer buffer;
  if ((PyObject *)Py_TYPE(array) != entry->field[NDARRAY]) return 0;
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

/* Reads (address, dtype, shape), and returns 0 if that raised. */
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

static PyObject *new_array(const entry_point *entry, int index, PyObject *shape, void **data) {
  PyObject *dtype = PyTuple_GetItem(entry->field[OUTPUT_DTYPES], index);
  PyObject *array = PyObject_CallFunctionObjArgs(entry->field[EMPTY], shape, dtype, NULL);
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

static PyObject *new_outputs(const entry_point *entry, PyObject *allocate, ingot_tensor *outputs) {
  PyObject *results = PyTuple_New(entry->output_count);
  for (int i = 0; results && i < entry->output_count; i++) {
    PyObject *shape = shape_of(&outputs[i]), *output = NULL;
    if (shape) {
      output = allocate ? new_by_callback(allocate, i, shape, &outputs[i].data)
                        : new_array(entry, i, shape, &outputs[i].data);
      Py_DECREF(shape);
    }
    if (!output || PyTuple_SetItem(results, i, output)) Py_CLEAR(results);
  }
  return results;
}

static PyObject *raise_status(const entry_point *entry, int status, const ingot_error *error) {
  PyObject *raised = PyObject_CallFunction(entry->field[ERROR_FOR], "iy", status, error->message);
  if (raised) PyErr_SetObject((PyObject *)Py_TYPE(raised), raised);
  Py_XDECREF(raised);
  return NULL;
}

/* A large new tensor is new memory, and faulting that in can take longer than filling it. NumPy
   gives this advice for its own arrays. */
static void advise_huge_pages(const ingot_tensor *tensor) {
#ifdef MADV_HUGEPAGE
  static const int item_bytes[] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8};
  const uintptr_t page = 2 << 20;
  uintptr_t bytes = item_bytes[tensor->dtype], data = (uintptr_t)tensor->data;
  for (int axis = 0; axis < tensor->rank; axis++) bytes *= tensor->shape[axis];
  uintptr_t start = (data + page - 1) & -page, end = (data + bytes) & -page;
  if (bytes >= 2 * page) madvise((void *)start, end - start, MADV_HUGEPAGE);
#else
  (void)tensor;
#endif
}

/* A thread that has given up the GIL for a run. */
typedef struct {
  PyThreadState *state;
  PyObject *paused;   /* As `Sessions.paused`. */
  int64_t last_check; /* In milliseconds; or 0 before the run's first poll. */
} detached_thread;

/* Returns -1 if one raised. A model's state is half updated meanwhile, and a handler may want it,
   as to save it on SIGTERM. So for such a model only SIGINT makes handlers run before the end. */
static int run_handlers(PyObject *paused) {
  if (paused == Py_None) return PyErr_CheckSignals();
  if (!PyOS_InterruptOccurred()) return 0;
  PyErr_SetInterruptEx(SIGINT); /* Asking has cleared it. */
  PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
  int status = !thread || PySet_Add(paused, thread) ? -1 : PyErr_CheckSignals();
  PySet_Clear(paused);
  Py_XDECREF(thread);
  return status;
}

/* Runs Python's signal handlers now and then, since taking the GIL may mean waiting for it. */
static int has_handler_raised(void *context) {
  enum { MILLISECONDS_BETWEEN_CHECKS = 100 };
  detached_thread *thread = context;
  struct timespec clock;
  timespec_get(&clock, TIME_UTC);
  int64_t now = clock.tv_sec * INT64_C(1000) + clock.tv_nsec / 1000000;
  if (!thread->last_check) thread->last_check = now;
  if (llabs(now - thread->last_check) < MILLISECONDS_BETWEEN_CHECKS) return 0;
  thread->last_check = now;
  PyEval_RestoreThread(thread->state);
  int has_raised = run_handlers(thread->paused);
  thread->state = PyEval_SaveThread();
  return has_raised;
}

/* If `allocate` is None, the caller has made the outputs. */
static PyObject *run_in(const entry_point *entry, void *session, ingot_tensor *inputs,
                        PyObject *allocate) {
  ingot_tensor *outputs = inputs + entry->input_count;
  ingot_error error;
  ingot_status status = allocate == Py_None
                            ? INGOT_OK
                            : entry->output_shapes(session, entry->index, inputs,
                                                   entry->input_count, outputs,
                                                   entry->output_count, &error);
  if (status) return raise_status(entry, status, &error);
  PyObject *results =
      allocate == Py_None ? Py_NewRef(Py_None) : new_outputs(entry, allocate, outputs);
  if (!results) return NULL;
  for (int i = 0; allocate && i < entry->output_count; i++) advise_huge_pages(&outputs[i]);
  detached_thread thread = {PyEval_SaveThread(), entry->field[PAUSED], 0};
  if (entry->set_interrupt) entry->set_interrupt(session, has_handler_raised, &thread, NULL);
  status = entry->run(session, entry->index, inputs, entry->input_count, outputs,
                      entry->output_count, &error);
  PyEval_RestoreThread(thread.state);
  if (!status) return results;
  Py_DECREF(results);
  return PyErr_Occurred() ? NULL : raise_status(entry, status, &error);
}

static PyObject *run_in_lent_session(const entry_point *entry, ingot_tensor *inputs,
                                     PyObject *allocate) {
  PyObject *session = PyObject_CallNoArgs(entry->field[TAKE]);
  if (!session) {
    PyErr_Clear();
    if (!(session = PyObject_CallNoArgs(entry->field[ACQUIRE]))) return NULL;
  }
  PyObject *results = run_in(entry, PyLong_AsVoidPtr(session), inputs, allocate);

  PyObject *type, *value, *traceback;
  if (!results) PyErr_Fetch(&type, &value, &traceback);
  PyObject *given = PyObject_CallFunctionObjArgs(entry->field[GIVE], session, NULL);
  if (!results)
    PyErr_Restore(type, value, traceback);
  else if (!given)
    Py_CLEAR(results);
  Py_XDECREF(given);
  Py_DECREF(session);
  return results;
}

/* With `allocate` the inputs are views. Without, they may be anything, and the result is None
   unless all are dense NumPy arrays. */
static PyObject *call(PyObject *capsule, PyObject *inputs, PyObject *allocate) {
  const entry_point *entry = PyCapsule_GetPointer(capsule, NULL);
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
  PyObject *results = readable   ? run_in_lent_session(entry, tensors, allocate)
                      : allocate ? NULL
                                 : Py_NewRef(Py_None);
  if (tensors != on_stack) PyMem_Free(tensors);
  return results;
}

static PyObject *on_arrays(PyObject *capsule, PyObject *arrays) {
  return call(capsule, arrays, NULL);
}

static PyObject *on_views(PyObject *capsule, PyObject *arguments) {
  PyObject *views, *allocate;
  if (!PyArg_UnpackTuple(arguments, "on_views", 2, 2, &views, &allocate)) return NULL;
  return call(capsule, views, allocate);
}

/* Sets the data of each port, and returns 0 if that raised. */
static int read_addresses(const entry_point *entry, PyObject *tensors, ingot_tensor *ports) {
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

static PyObject *on_tensors(PyObject *capsule, PyObject *arguments) {
  const entry_point *entry = PyCapsule_GetPointer(capsule, NULL);
  PyObject *description, *tensors;
  if (!PyArg_UnpackTuple(arguments, "on_tensors", 2, 2, &description, &tensors)) return NULL;
  ingot_tensor on_stack[PORTS_ON_STACK], *ports = on_stack;
  size_t bytes = (entry->input_count + entry->output_count) * sizeof *ports;
  if ((size_t)PyBytes_Size(description) != bytes)
    return PyErr_Format(PyExc_TypeError, "expected a description of %zu bytes", bytes);
  if (bytes > sizeof on_stack && !(ports = PyMem_Malloc(bytes))) return PyErr_NoMemory();
  memcpy(ports, PyBytes_AsString(description), bytes);
  PyObject *result =
      read_addresses(entry, tensors, ports) ? run_in_lent_session(entry, ports, Py_None) : NULL;
  if (ports != on_stack) PyMem_Free(ports);
  return result;
}

static PyMethodDef on_tensors_method = {"on_tensors", on_tensors, METH_VARARGS, NULL};
static PyMethodDef on_arrays_method = {"on_arrays", on_arrays, METH_O, NULL};
static PyMethodDef on_views_method = {"on_views", on_views, METH_VARARGS, NULL};

static PyObject *bind(PyObject *module, PyObject *fields) {
  (void)module;
  entry_point unpacked = {.owner = fields};
  for (int i = 0; i < FIELD_COUNT; i++)
    if (!(unpacked.field[i] = PyTuple_GetItem(fields, i))) return NULL;
  unpacked.index = PyLong_AsLong(unpacked.field[ENTRY]);
  unpacked.output_shapes = (shapes_function *)PyLong_AsVoidPtr(unpacked.field[SHAPES_ADDRESS]);
  unpacked.run = (run_function *)PyLong_AsVoidPtr(unpacked.field[RUN_ADDRESS]);
  unpacked.set_interrupt =
      (interrupt_function *)PyLong_AsVoidPtr(unpacked.field[INTERRUPT_ADDRESS]);
  unpacked.mutated = PyBytes_AsString(unpacked.field[MUTATED]);
  unpacked.input_count = PyBytes_Size(unpacked.field[MUTATED]);
  unpacked.output_count = PyTuple_Size(unpacked.field[OUTPUT_DTYPES]);
  if (PyErr_Occurred()) return NULL;

  entry_point *entry = PyMem_Malloc(sizeof *entry);
  if (!entry) return PyErr_NoMemory();
  *entry = unpacked;
  PyObject *capsule = PyCapsule_New(entry, NULL, release_entry_point);
  if (!capsule) {
    PyMem_Free(entry);
    return NULL;
  }
  Py_INCREF(fields);
  PyObject *callers = NULL;
  if ((entry->data_ptr = PyUnicode_InternFromString("data_ptr")))
    callers = Py_BuildValue("NNN", PyCFunction_New(&on_arrays_method, capsule),
                            PyCFunction_New(&on_views_method, capsule),
                            PyCFunction_New(&on_tensors_method, capsule));
  Py_DECREF(capsule);
  return callers;
}

/* `parts` is (arity, on_arrays, result, general), as calls.py describes. */
static PyObject *try_arrays_first(PyObject *parts, PyObject *args, PyObject *keywords) {
  if ((!keywords || !PyDict_Size(keywords)) &&
      PyTuple_Size(args) == PyLong_AsSsize_t(PyTuple_GetItem(parts, 0))) {
    PyObject *outputs = PyObject_CallFunctionObjArgs(PyTuple_GetItem(parts, 1), args, NULL);
    if (!outputs) return NULL;
    if (outputs != Py_None) {
      PyObject *result = PyObject_CallFunctionObjArgs(PyTuple_GetItem(parts, 2), outputs, NULL);
      Py_DECREF(outputs);
      return result;
    }
    Py_DECREF(outputs);
  }
  return PyObject_Call(PyTuple_GetItem(parts, 3), args, keywords);
}

static PyMethodDef entry_point_method = {
    "entry_point", (PyCFunction)(void (*)(void))try_arrays_first, METH_VARARGS | METH_KEYWORDS,
    "Runs an entry point of an ingot.Model."};

static PyObject *shortcut(PyObject *module, PyObject *parts) {
  (void)module;
  if (!PyTuple_GetItem(parts, 3)) return NULL;
  return PyCFunction_New(&entry_point_method, parts);
}

static PyMethodDef methods[] = {
    {"shortcut", shortcut, METH_VARARGS, "Puts on_arrays in front of a general call."},
    {"bind", bind, METH_O, "Gives on_arrays, on_views and on_tensors for an entry point."},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__call(void) { return define_module("_call", methods); }
