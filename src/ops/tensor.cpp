#include "narrowbit/tensor.hpp"

#include <algorithm>
#include <stdexcept>

#include "narrowbit/runtime.hpp"

namespace narrowbit {

std::string_view version() { return NARROWBIT_VERSION; }

TensorView TensorView::contiguous(const void* data, DType dtype,
                                  std::initializer_list<std::int64_t> shape, Device device) {
  if (shape.size() > kMaxRank) {
    throw std::invalid_argument("shape has " + std::to_string(shape.size()) +
                                " dimensions, but at most " + std::to_string(kMaxRank) + " fit");
  }
  TensorView view{const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

std::int64_t TensorView::numel() const {
  std::int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

bool TensorView::is_contiguous() const {
  std::int64_t expected = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return numel() == 0;
    expected *= shape[axis];
  }
  return true;
}

std::string to_string(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return "float32";
    case DType::Float16:
      return "float16";
    case DType::BFloat16:
      return "bfloat16";
    case DType::Float64:
      return "float64";
    case DType::Int8:
      return "int8";
    case DType::UInt8:
      return "uint8";
    case DType::Int32:
      return "int32";
    case DType::Int64:
      return "int64";
    case DType::Float8E4M3:
      return "float8_e4m3fn";
    case DType::Float8E4M3Fnuz:
      return "float8_e4m3fnuz";
  }
  return "unknown";
}

std::string to_string(Device device) {
  return device.kind == DeviceKind::Cpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

}  // namespace narrowbit
