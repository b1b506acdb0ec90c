/* What Ingot's extension modules share. */
#include <Python.h>

/* None keeps anything that a call changes, so a free-threaded Python need not turn on its GIL. */
static inline PyObject *define_module(const char *name, PyMethodDef *methods) {
  static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
      {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
      {0, NULL},
  };
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_slots = slots};
  module.m_name = name;
  module.m_methods = methods;
  return PyModuleDef_Init(&module);
}
