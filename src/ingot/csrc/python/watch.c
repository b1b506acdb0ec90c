/* The fast path of the JIT's guards: compares Python objects by identity on every call. */
#include <Python.h>
#include <stdint.h>

/* The fields of a `Watch`, which _jit/dependencies.py describes. */
enum { LIVE, ITEMS, SEQUENCES, OBJECTS, QUERIES, ABSENT, FIELD_COUNT };

/* A tuple's items as an array. Through the limited API, each item would cost a call. */
typedef struct {
  PyObject **at;
  Py_ssize_t count;
} span;

static Py_ssize_t tuple_items_offset; /* In bytes. */
static PyObject *dict_name;

static span items_of(PyObject *tuple) {
  return (span){(PyObject **)((char *)tuple + tuple_items_offset), Py_SIZE(tuple)};
}

/* Whether `found` is `wanted`, or the object that `wanted` refers to weakly. */
static int matches(PyObject *found, PyObject *wanted) {
  if (found == wanted) return 1;
  if (!found || found == Py_None || !PyWeakref_CheckRefExact(wanted)) return 0;
  PyObject *referent = PyObject_CallNoArgs(wanted);
  Py_XDECREF(referent);
  return referent == found;
}

/* Like `matches`, but steals the reference to `found`, which is NULL after an error. */
static int consume_match(PyObject *found, PyObject *wanted) {
  int result = matches(found, wanted);
  Py_XDECREF(found);
  return result;
}

static int items_hold(span items, PyObject *absent) {
  for (PyObject **at = items.at; at < items.at + items.count; at += 3) {
    PyObject *found = PyDict_GetItemWithError(at[0], at[1]);
    if (!matches(found ? found : absent, at[2])) return 0;
  }
  return 1;
}

static int sequences_hold(span sequences) {
  int holds = 1;
  for (PyObject **at = sequences.at; holds && at < sequences.at + sequences.count; at += 2) {
    Py_ssize_t length = Py_SIZE(at[1]);
    if (PyObject_Size(at[0]) != length) return 0;
    if (!length) continue;
    PyObject *iterator = PyObject_GetIter(at[0]);
    if (!iterator) return 0;
    for (Py_ssize_t i = 0; holds && i < length; i++)
      holds = consume_match(PyIter_Next(iterator), items_of(at[1]).at[i]);
    Py_DECREF(iterator);
  }
  return holds;
}

static int objects_hold(span objects) {
  for (PyObject **at = objects.at; at < objects.at + objects.count; at += 3)
    if ((PyObject *)Py_TYPE(at[0]) != at[1] ||
        (at[2] != Py_None && !consume_match(PyObject_GetAttr(at[0], dict_name), at[2])))
      return 0;
  return 1;
}

static int queries_hold(span queries) {
  for (PyObject **at = queries.at; at < queries.at + queries.count; at += 2)
    if (!consume_match(PyObject_CallNoArgs(at[0]), at[1])) return 0;
  return 1;
}

/* Adds to an open-addressed set that has a free slot, and returns whether the item is new. */
static int insert(PyObject **set, size_t size, PyObject *item) {
  size_t slot = ((uintptr_t)item >> 4) * 0x9E3779B1u >> 8 & (size - 1); /* Fibonacci hashing. */
  for (; set[slot]; slot = (slot + 1) & (size - 1))
    if (set[slot] == item) return 0;
  set[slot] = item;
  return 1;
}

/* Returns the arguments and then the live tensors, or NULL if any occurs twice. */
static PyObject *distinct_tensors(span live, PyObject *arguments) {
  Py_ssize_t arity = Py_SIZE(arguments), count = arity + live.count / 2;
  size_t size = 4;
  while (size < 2 * (size_t)count) size *= 2;
  PyObject *found = PyTuple_New(count), **set = PyMem_Calloc(size, sizeof *set);
  for (Py_ssize_t i = 0; found && i < count; i++) {
    PyObject *item;
    if (i < arity) {
      item = Py_NewRef(items_of(arguments).at[i]);
    } else {
      PyObject **at = live.at + 2 * (i - arity);
      item = at[1] == Py_None ? PyObject_CallNoArgs(at[0]) : PyObject_GetItem(at[0], at[1]);
    }
    if (!item || PyTuple_SetItem(found, i, item) || !set || !insert(set, size, item))
      Py_CLEAR(found);
  }
  PyMem_Free(set);
  return found;
}

static PyObject *check_watch(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  (void)module;
  if (count != 2 || PyTuple_Size(given[0]) != FIELD_COUNT || !PyTuple_Check(given[1]))
    return PyErr_Format(PyExc_TypeError, "expected a watch and a tuple");
  PyObject **field = items_of(given[0]).at, *found = NULL;
  if (items_hold(items_of(field[ITEMS]), field[ABSENT]) &&
      sequences_hold(items_of(field[SEQUENCES])) && objects_hold(items_of(field[OBJECTS])) &&
      queries_hold(items_of(field[QUERIES])))
    found = distinct_tensors(items_of(field[LIVE]), given[1]);
  if (found) return found;
  /* These errors only mean that something is no longer there. */
  if (PyErr_ExceptionMatches(PyExc_LookupError) || PyErr_ExceptionMatches(PyExc_ValueError) ||
      PyErr_ExceptionMatches(PyExc_AttributeError))
    PyErr_Clear();
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"check_watch", (PyCFunction)(void (*)(void))check_watch, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

int ig_export_watch(PyObject *module) {
  PyObject *size = PyObject_GetAttrString((PyObject *)&PyTuple_Type, "__basicsize__");
  if (!size) return -1;
  tuple_items_offset = PyLong_AsSsize_t(size);
  Py_DECREF(size);
  dict_name = PyUnicode_InternFromString("__dict__");
  return dict_name ? PyModule_AddFunctions(module, functions) : -1;
}
