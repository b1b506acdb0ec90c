/* The extension module ingot._native, whose interface is described in _native.pyi.

   It uses Python's stable ABI, and reaches NumPy only through the buffer protocol and
   numpy.empty, so one build serves every later version of both. */
#include <Python.h>

int ig_export_caller(PyObject *module);
int ig_export_openmp(PyObject *module);
int ig_export_watch(PyObject *module);

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, ig_export_caller},
    {Py_mod_exec, ig_export_openmp},
    {Py_mod_exec, ig_export_watch},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED}, /* No call changes the module's state. */
#endif
    {0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "ingot._native", .m_slots = slots};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
