#include "ops/heads.hpp"

#include <string>

#include "narrowbit/attention.hpp"

namespace narrowbit::ops {

HeadShape head_shape(const Argument& argument) {
  const auto& sizes = argument.rank(4)->shape;
  if (sizes[3] < 1 || sizes[3] > kMaxHeadSize) {
    argument.fail_shape("1 to " + std::to_string(kMaxHeadSize) + " channels");
  }
  return {sizes[0], sizes[1], sizes[2], static_cast<int>(sizes[3])};
}

HeadTensor as_heads(const TensorView& view) {
  const auto stride = [&](int from_end) {
    const int axis = view.rank - from_end;
    return axis < 0 || view.shape[axis] == 1 ? 0 : view.strides[axis];
  };
  return {view.data, view.dtype, stride(4), stride(3), stride(2), stride(1)};
}

}  // namespace narrowbit::ops
