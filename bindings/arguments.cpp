#include "arguments.hpp"

#include <algorithm>
#include <string>

namespace narrowbit::bindings {
namespace {

struct Torch {
  PyTypeObject* tensor_type = nullptr;
  PyTypeObject* parameter_type = nullptr;
  PyObject* is_neg = nullptr;
  const DLPackExchangeAPI* exchange = nullptr;
} torch;

PyObject* checked(PyObject* result) {
  if (result == nullptr) throw PythonError();
  return result;
}

std::optional<DType> dtype_of(DLDataType type) {
  struct Entry {
    int code;
    int bits;
    DType dtype;
  };
  static constexpr Entry kEntries[] = {
      {kDLFloat, 32, DType::Float32}, {kDLBfloat, 16, DType::BFloat16},
      {kDLInt, 8, DType::Int8},       {kDLFloat8_e4m3fn, 8, DType::Float8E4M3},
      {kDLFloat, 16, DType::Float16}, {kDLInt, 32, DType::Int32},
      {kDLInt, 64, DType::Int64},     {kDLFloat, 64, DType::Float64},
      {kDLUInt, 8, DType::UInt8},     {kDLFloat8_e4m3fnuz, 8, DType::Float8E4M3Fnuz}};
  for (const Entry& entry : kEntries) {
    if (entry.code == type.code && entry.bits == type.bits && type.lanes == 1) return entry.dtype;
  }
  return std::nullopt;
}

DLDevice dlpack_device(Device device) {
  return {device.kind == DeviceKind::Cpu ? kDLCPU : kDLCUDA, device.index};
}

bool is_negated(PyObject* tensor) {
  PyObject* answer = checked(PyObject_CallFunctionObjArgs(torch.is_neg, tensor, nullptr));
  const bool negated = answer == Py_True;
  Py_DECREF(answer);
  return negated;
}

[[noreturn]] void refuse(const char* operation, const char* name, PyObject* tensor,
                         const char* attribute, const char* needed) {
  PyObject* given = checked(PyObject_GetAttrString(tensor, attribute));
  PyErr_Format(PyExc_ValueError, "%s: `%s` has %s %S, but needs %s", operation, name, attribute,
               given, needed);
  Py_DECREF(given);
  throw PythonError();
}

}  // namespace

void bind_tensor_types(PyObject* tensor_type, PyObject* parameter_type) {
  // These references last as long as the process.
  PyObject* capsule = checked(PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__"));
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (header == nullptr) throw PythonError();
  const std::uint32_t offered = header->version.major;
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  if (header == nullptr) {
    throw std::runtime_error("PyTorch speaks DLPack " + std::to_string(offered) +
                             ", but narrowbit was built for DLPack " +
                             std::to_string(DLPACK_MAJOR_VERSION));
  }
  torch = {reinterpret_cast<PyTypeObject*>(Py_NewRef(tensor_type)),
           reinterpret_cast<PyTypeObject*>(Py_NewRef(parameter_type)),
           checked(PyObject_GetAttrString(tensor_type, "is_neg")),
           reinterpret_cast<const DLPackExchangeAPI*>(header)};
}

Arguments::Arguments(const char* operation, PyObject* const* values, Py_ssize_t count)
    : operation_(operation), values_(values), remaining_(count) {
  if (torch.exchange == nullptr) throw std::runtime_error("bind_tensor_types was not called");
  dispatched_ = flag();
}

PyObject* Arguments::next() {
  if (remaining_-- <= 0) fail("too few arguments");
  return *values_++;
}

bool Arguments::skip_none() { return remaining_ > 0 && *values_ == Py_None && next() != nullptr; }

void Arguments::fail(const std::string& message) const {
  throw std::invalid_argument(std::string(operation_) + ": " + message);
}

void Arguments::fail_type(const char* name, PyObject* value, const char* needed) const {
  PyErr_Clear();
  PyErr_Format(PyExc_TypeError, "%s: `%s` has type %S, but needs to be %s", operation_, name,
               Py_TYPE(value), needed);
  throw PythonError();
}

TensorView Arguments::read_tensor(const char* name, bool takes_bool) {
  PyObject* value = next();
  if (Py_TYPE(value) != torch.tensor_type && Py_TYPE(value) != torch.parameter_type) {
    if (PyType_IsSubtype(Py_TYPE(value), torch.tensor_type) == 0)
      fail_type(name, value, "a tensor");
    if (!dispatched_) throw NeedsDispatcher();
  }
  DLTensor source{};
  if (torch.exchange->dltensor_from_py_object_no_sync(value, &source) != 0) {
    if (dispatched_) throw PythonError();
    PyErr_Clear();
    throw NeedsDispatcher();
  }
  const std::optional<DType> dtype =
      takes_bool && source.dtype.code == kDLBool ? DType::UInt8 : dtype_of(source.dtype);
  if (!dtype) refuse(operation_, name, value, "dtype", "one that narrowbit supports");
  if (source.ndim > kMaxRank) refuse(operation_, name, value, "ndim", "at most 8");
  TensorView view{source.data, *dtype, {}, source.ndim};
  if (source.device.device_type == kDLCUDA) {
    view.device = {DeviceKind::Cuda, source.device.device_id};
  } else if (source.device.device_type != kDLCPU && source.device.device_type != kDLCUDAHost) {
    refuse(operation_, name, value, "device", "a CPU or an NVIDIA GPU");
  }
  std::copy_n(source.shape, source.ndim, view.shape.begin());
  std::copy_n(source.strides, source.ndim, view.strides.begin());
  if (view.data != nullptr) view.data = static_cast<char*>(view.data) + source.byte_offset;
  const bool readable = (view.data != nullptr || view.numel() == 0) &&
                        reinterpret_cast<std::uintptr_t>(view.data) % element_bytes(*dtype) == 0;
  if (!dispatched_ && (!readable || is_negated(value))) throw NeedsDispatcher();
  if (!device_) device_ = view.device;
  return view;
}

std::optional<TensorView> Arguments::optional_tensor(const char* name) {
  return skip_none() ? std::nullopt : std::optional(tensor(name));
}

std::optional<TensorView> Arguments::optional_mask(const char* name) {
  return skip_none() ? std::nullopt : std::optional(read_tensor(name, true));
}

std::int64_t Arguments::integer(const char* name) {
  PyObject* value = next();
  const std::int64_t result = PyLong_AsLongLong(value);
  if (result == -1 && PyErr_Occurred() != nullptr) fail_type(name, value, "a 64-bit integer");
  return result;
}

float Arguments::real(const char* name) {
  PyObject* value = next();
  const double result = PyFloat_AsDouble(value);
  if (result == -1 && PyErr_Occurred() != nullptr) fail_type(name, value, "a number");
  return static_cast<float>(result);
}

std::optional<float> Arguments::optional_real(const char* name) {
  return skip_none() ? std::nullopt : std::optional(real(name));
}

bool Arguments::flag() {
  const int truth = PyObject_IsTrue(next());
  if (truth < 0) throw PythonError();
  return truth != 0;
}

Context Arguments::context(std::size_t workspace_bytes) {
  const DLDevice device = dlpack_device(device_.value_or(Device{}));
  Context context;
  if (device.device_type == kDLCUDA &&
      torch.exchange->current_work_stream(kDLCUDA, device.device_id, &context.stream) != 0) {
    throw PythonError();
  }
  if (workspace_bytes == 0) return context;
  auto size = static_cast<std::int64_t>(workspace_bytes);
  DLTensor prototype{nullptr, device, 1, {kDLUInt, 8, 1}, &size, nullptr, 0};
  DLManagedTensorVersioned* block = nullptr;
  const auto report = [](void* /*context*/, const char* /*kind*/, const char* message) {
    PyErr_SetString(PyExc_RuntimeError, message);
  };
  if (torch.exchange->managed_tensor_allocator(&prototype, &block, nullptr, report) != 0) {
    throw PythonError();
  }
  // PyTorch's allocator is stream-ordered, so the block may be freed while kernels still use it.
  workspace_ = {block, block->deleter};
  context.workspace = static_cast<char*>(block->dl_tensor.data) + block->dl_tensor.byte_offset;
  context.workspace_bytes = workspace_bytes;
  return context;
}

}  // namespace narrowbit::bindings
