// Checked operands of shape [batch, heads, tokens, channels].
#pragma once

#include <cstdint>

#include "formats/arithmetic.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

struct HeadShape {
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t tokens = 0;
  int channels = 0;  // from 1 to kMaxHeadSize
};

// Strides are in elements, and 0 along a dimension of size 1.
struct HeadTensor {
  void* data = nullptr;
  DType dtype = DType::Float32;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t token_stride = 0;
  std::int64_t channel_stride = 1;

  [[nodiscard]] NARROWBIT_INLINE std::int64_t offset(std::int64_t batch, std::int64_t head,
                                                     std::int64_t token,
                                                     std::int64_t channel = 0) const {
    return batch * batch_stride + head * head_stride + token * token_stride +
           channel * channel_stride;
  }
};

}  // namespace narrowbit
