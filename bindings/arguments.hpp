// Python arguments as C++ values. Tensors cross through DLPack's C exchange API, so one binary
// serves every PyTorch version.
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>

#include "narrowbit/context.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit::bindings {

// Python's error indicator is already set.
struct PythonError : std::exception {};
// An argument cannot be read as it lies: a subclass, or a negated, meta or misaligned tensor.
struct NeedsDispatcher : std::exception {};

// Remembers PyTorch's tensor types and exchange table. Must precede any operation.
void bind_tensor_types(PyObject* tensor_type, PyObject* parameter_type);

// Reads positional arguments in order. The first says whether PyTorch's dispatcher made the call.
class Arguments {
 public:
  Arguments(const char* operation, PyObject* const* values, Py_ssize_t count);

  TensorView tensor(const char* name) { return read_tensor(name, false); }
  std::optional<TensorView> optional_tensor(const char* name);
  // Also takes a bool tensor, as UInt8.
  std::optional<TensorView> optional_mask(const char* name);
  std::int64_t integer(const char* name);
  float real(const char* name);
  std::optional<float> optional_real(const char* name);
  bool flag();

  [[noreturn]] void fail(const std::string& message) const;

  // PyTorch's current stream on the first tensor's device, and workspace from its allocator.
  Context context(std::size_t workspace_bytes = 0);

 private:
  PyObject* next();
  bool skip_none();
  TensorView read_tensor(const char* name, bool takes_bool);
  [[noreturn]] void fail_type(const char* name, PyObject* value, const char* needed) const;

  const char* operation_;
  PyObject* const* values_;
  Py_ssize_t remaining_;
  bool dispatched_ = false;
  std::optional<Device> device_;
  std::unique_ptr<DLManagedTensorVersioned, void (*)(DLManagedTensorVersioned*)> workspace_{
      nullptr, nullptr};
};

template <class Body>
void without_gil(Body&& body) {
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> released(PyEval_SaveThread(),
                                                                          PyEval_RestoreThread);
  body();
}

template <class Body>
PyObject* translate_errors(Body&& body) noexcept {
  try {
    return body();
  } catch (const NeedsDispatcher&) {
    return Py_NewRef(Py_NotImplemented);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace narrowbit::bindings
