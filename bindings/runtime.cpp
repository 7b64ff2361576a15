// narrowbit/runtime.hpp for Python, and the one-time introduction to PyTorch.
#include "arguments.hpp"

#include <string>

#include "methods.hpp"
#include "narrowbit/runtime.hpp"

namespace narrowbit::bindings {
namespace {

PyObject* call_bind_tensor_types(PyObject* /*module*/, PyObject* arguments) {
  PyObject* tensor_type = nullptr;
  PyObject* parameter_type = nullptr;
  if (PyArg_ParseTuple(arguments, "O!O!", &PyType_Type, &tensor_type, &PyType_Type,
                       &parameter_type) == 0) {
    return nullptr;
  }
  return translate_errors([&] {
    bind_tensor_types(tensor_type, parameter_type);
    Py_RETURN_NONE;
  });
}

PyObject* call_version(PyObject* /*module*/, PyObject* /*unused*/) {
  return PyUnicode_FromStringAndSize(version().data(), static_cast<Py_ssize_t>(version().size()));
}

PyObject* call_cpu_info(PyObject* /*module*/, PyObject* /*unused*/) {
  return translate_errors([] {
    return Py_BuildValue("{s:s,s:s,s:i}", "best_isa", to_string(best_cpu_isa()).c_str(),
                         "active_isa", to_string(active_cpu_isa()).c_str(), "threads",
                         cpu_threads());
  });
}

PyObject* call_cuda_info(PyObject* /*module*/, PyObject* /*unused*/) {
  return translate_errors([] {
    const CudaInfo info = cuda_info();
    PyObject* devices = PyList_New(static_cast<Py_ssize_t>(info.devices.size()));
    if (devices == nullptr) throw PythonError();
    Py_ssize_t index = 0;
    for (const CudaDeviceInfo& device : info.devices) {
      PyList_SetItem(
          devices, index++,
          Py_BuildValue("{s:s,s:i,s:s}", "name", device.name.c_str(), "compute_capability",
                        device.compute_capability, "path", device.path.c_str()));
    }
    return Py_BuildValue("{s:O,s:i,s:i,s:s,s:N}", "built", info.built ? Py_True : Py_False,
                         "toolkit_version", info.toolkit_version, "driver_version",
                         info.driver_version, "problem", info.problem.c_str(), "devices", devices);
  });
}

PyObject* call_limit_cpu_isa(PyObject* /*module*/, PyObject* name) {
  const char* text = PyUnicode_AsUTF8AndSize(name, nullptr);
  if (text == nullptr) return nullptr;
  return translate_errors([&] {
    limit_cpu_isa(parse_cpu_isa(text));
    Py_RETURN_NONE;
  });
}

PyObject* call_force_sm80_path(PyObject* /*module*/, PyObject* forced) {
  force_sm80_path(forced == Py_True);
  Py_RETURN_NONE;
}

}  // namespace

PyMethodDef* runtime_methods() {
  static PyMethodDef methods[] = {
      {"bind_tensor_types", call_bind_tensor_types, METH_VARARGS, nullptr},
      {"version", call_version, METH_NOARGS, nullptr},
      {"cpu_info", call_cpu_info, METH_NOARGS, nullptr},
      {"cuda_info", call_cuda_info, METH_NOARGS, nullptr},
      {"limit_cpu_isa", call_limit_cpu_isa, METH_O, nullptr},
      {"force_sm80_path", call_force_sm80_path, METH_O, nullptr},
      {}};
  return methods;
}

}  // namespace narrowbit::bindings
