/* The part of a guard that runs on every call. watch.py has the same in Python. */
#include "../runtime/extension.h"

#include <stdint.h>

/* The fields of a `Watch`. */
enum { LIVE, ITEMS, SEQUENCES, OBJECTS, ANSWERS, ABSENT, FIELD_COUNT };

/* A tuple's items as an array. Through the limited API each would cost a call. */
typedef struct {
  PyObject **at;
  Py_ssize_t count;
} row;

static Py_ssize_t first_item; /* Its offset in a tuple, in bytes. */
static PyObject *dict_name;

static row row_of(PyObject *tuple) {
  return (row){(PyObject **)((char *)tuple + first_item), Py_SIZE(tuple)};
}

static int fits(PyObject *found, PyObject *wanted) {
  if (found == wanted) return 1;
  if (!found || found == Py_None || !PyWeakref_CheckRefExact(wanted)) return 0;
  PyObject *referent = PyObject_CallNoArgs(wanted);
  Py_XDECREF(referent);
  return referent == found;
}

/* Takes over the reference to `found`, which is NULL after an error. */
static int new_fits(PyObject *found, PyObject *wanted) {
  int result = fits(found, wanted);
  Py_XDECREF(found);
  return result;
}

static int items_hold(row items, PyObject *absent) {
  for (PyObject **at = items.at; at < items.at + items.count; at += 3) {
    PyObject *found = PyDict_GetItemWithError(at[0], at[1]);
    if (!fits(found ? found : absent, at[2])) return 0;
  }
  return 1;
}

static int sequences_hold(row sequences) {
  int holds = 1;
  for (PyObject **at = sequences.at; holds && at < sequences.at + sequences.count; at += 2) {
    Py_ssize_t length = Py_SIZE(at[1]);
    if (PyObject_Size(at[0]) != length) return 0;
    if (!length) continue;
    PyObject *iterator = PyObject_GetIter(at[0]);
    if (!iterator) return 0;
    for (Py_ssize_t i = 0; holds && i < length; i++)
      holds = new_fits(PyIter_Next(iterator), row_of(at[1]).at[i]);
    Py_DECREF(iterator);
  }
  return holds;
}

static int objects_hold(row objects) {
  for (PyObject **at = objects.at; at < objects.at + objects.count; at += 3)
    if ((PyObject *)Py_TYPE(at[0]) != at[1] ||
        (at[2] != Py_None && !new_fits(PyObject_GetAttr(at[0], dict_name), at[2])))
      return 0;
  return 1;
}

static int answers_hold(row answers) {
  for (PyObject **at = answers.at; at < answers.at + answers.count; at += 2)
    if (!new_fits(PyObject_CallNoArgs(at[0]), at[1])) return 0;
  return 1;
}

/* Adds to a hash set with room to spare, and tells whether the item is new. */
static int is_new(PyObject **set, size_t size, PyObject *item) {
  size_t slot = ((uintptr_t)item >> 4) * 0x9E3779B1u >> 8 & (size - 1);
  for (; set[slot]; slot = (slot + 1) & (size - 1))
    if (set[slot] == item) return 0;
  set[slot] = item;
  return 1;
}

static PyObject *distinct_tensors(row live, PyObject *arguments) {
  Py_ssize_t arity = Py_SIZE(arguments), count = arity + live.count / 2;
  size_t size = 4;
  while (size < 2 * (size_t)count) size *= 2;
  PyObject *found = PyTuple_New(count), **set = PyMem_Calloc(size, sizeof *set);
  for (Py_ssize_t i = 0; found && i < count; i++) {
    PyObject *item;
    if (i < arity) {
      item = Py_NewRef(row_of(arguments).at[i]);
    } else {
      PyObject **at = live.at + 2 * (i - arity);
      item = at[1] == Py_None ? PyObject_CallNoArgs(at[0]) : PyObject_GetItem(at[0], at[1]);
    }
    if (!item || PyTuple_SetItem(found, i, item) || !set || !is_new(set, size, item))
      Py_CLEAR(found);
  }
  PyMem_Free(set);
  return found;
}

static PyObject *look(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  (void)module;
  if (count != 2 || PyTuple_Size(given[0]) != FIELD_COUNT || !PyTuple_Check(given[1]))
    return PyErr_Format(PyExc_TypeError, "expected a watch and a tuple");
  PyObject **field = row_of(given[0]).at, *found = NULL;
  if (items_hold(row_of(field[ITEMS]), field[ABSENT]) && sequences_hold(row_of(field[SEQUENCES])) &&
      objects_hold(row_of(field[OBJECTS])) && answers_hold(row_of(field[ANSWERS])))
    found = distinct_tensors(row_of(field[LIVE]), given[1]);
  if (found) return found;
  if (PyErr_ExceptionMatches(PyExc_LookupError) || PyErr_ExceptionMatches(PyExc_ValueError) ||
      PyErr_ExceptionMatches(PyExc_AttributeError))
    PyErr_Clear();
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"look", (PyCFunction)(void (*)(void))look, METH_FASTCALL, "As `look_in_python`."},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__watch(void) {
  PyObject *size = PyObject_GetAttrString((PyObject *)&PyTuple_Type, "__basicsize__");
  if (!size) return NULL;
  first_item = PyLong_AsSsize_t(size);
  Py_DECREF(size);
  dict_name = PyUnicode_InternFromString("__dict__");
  return dict_name ? define_module("_watch", methods) : NULL;
}
