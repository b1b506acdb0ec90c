/* The part of a guard that runs on every call. watch.py has the same in Python. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

/* The fields of a `Watch`, all tuples. */
enum { CONTAINERS, KEYS, VALUES, COLLECTIONS, LENGTHS, SETTINGS, ANSWERS, FIELD_COUNT };

static int lengths_hold(PyObject *collections, PyObject *lengths) {
  for (Py_ssize_t i = PyTuple_Size(collections); i-- > 0;)
    if (PyObject_Size(PyTuple_GetItem(collections, i)) !=
        PyLong_AsSsize_t(PyTuple_GetItem(lengths, i)))
      return 0;
  return 1;
}

static int settings_hold(PyObject *settings, PyObject *answers) {
  int same = 1;
  for (Py_ssize_t i = PyTuple_Size(settings); same && i-- > 0;) {
    PyObject *answer = PyObject_CallNoArgs(PyTuple_GetItem(settings, i));
    same = answer == PyTuple_GetItem(answers, i);
    Py_XDECREF(answer);
  }
  return same;
}

/* Puts the items that have no expected value, which come first, at the end of `found`. */
static int items_hold(PyObject *const *field, Py_ssize_t live, PyObject *found) {
  Py_ssize_t start = PyTuple_Size(found) - live;
  for (Py_ssize_t i = PyTuple_Size(field[KEYS]); i-- > 0;) {
    PyObject *item =
        PyObject_GetItem(PyTuple_GetItem(field[CONTAINERS], i), PyTuple_GetItem(field[KEYS], i));
    if (!item) return 0;
    if (i < live) {
      PyTuple_SetItem(found, start + i, item);
      continue;
    }
    int same = item == PyTuple_GetItem(field[VALUES], i - live);
    Py_DECREF(item);
    if (!same) return 0;
  }
  return 1;
}

static PyObject *look(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  (void)module;
  if (count != 2 || PyTuple_Size(given[0]) != FIELD_COUNT || !PyTuple_Check(given[1]))
    return PyErr_Format(PyExc_TypeError, "expected a watch and a tuple");
  PyObject *field[FIELD_COUNT];
  for (int i = 0; i < FIELD_COUNT; i++) field[i] = PyTuple_GetItem(given[0], i);
  Py_ssize_t arity = PyTuple_Size(given[1]);
  Py_ssize_t live = PyTuple_Size(field[KEYS]) - PyTuple_Size(field[VALUES]);
  PyObject *found = PyTuple_New(arity + live);
  if (!found) return NULL;
  for (Py_ssize_t i = 0; i < arity; i++)
    PyTuple_SetItem(found, i, Py_NewRef(PyTuple_GetItem(given[1], i)));
  if (items_hold(field, live, found) && lengths_hold(field[COLLECTIONS], field[LENGTHS]) &&
      settings_hold(field[SETTINGS], field[ANSWERS]))
    return found;
  Py_DECREF(found);
  if (PyErr_ExceptionMatches(PyExc_LookupError) || PyErr_ExceptionMatches(PyExc_ValueError))
    PyErr_Clear();
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"look", (PyCFunction)(void (*)(void))look, METH_FASTCALL, "As `look_in_python`."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_watch", .m_methods = methods};

PyMODINIT_FUNC PyInit__watch(void) { return PyModuleDef_Init(&module); }
