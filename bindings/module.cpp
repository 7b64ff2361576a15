#include <initializer_list>

#include "methods.hpp"

PyMODINIT_FUNC PyInit__native() {  // NOLINT(bugprone-reserved-identifier): CPython's naming rule
  using namespace narrowbit::bindings;
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                                   "narrowbit._native",
                                   "narrowbit's C++ core. Internal: use narrowbit.ops.",
                                   -1,
                                   operation_methods(),
                                   nullptr,
                                   nullptr,
                                   nullptr,
                                   nullptr};
  PyObject* module = PyModule_Create(&definition);
  for (PyMethodDef* methods : {attention_methods(), fused_methods(), runtime_methods()}) {
    if (module != nullptr && PyModule_AddFunctions(module, methods) != 0) Py_CLEAR(module);
  }
  return module;
}
