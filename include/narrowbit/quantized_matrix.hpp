// The description of quantized data that every kernel takes.
#pragma once

#include <cstdint>
#include <optional>

#include "narrowbit/tensor.hpp"

namespace narrowbit {

// Edge of a weight block, and width of an activation group.
inline constexpr std::int64_t kBlockSize = 128;

// A [rows, columns] matrix whose values are (code - zero point) * scale.
//
// The shape of `scales` gives their granularity:
//   one element                                  the whole tensor
//   [rows] or [rows, 1]                          one for each row (token or output channel)
//   [rows, ceil(columns / 128)]                  one for each 128 columns of a row
//   [ceil(rows / 128), ceil(columns / 128)]      one for each 128x128 block
// Where two lines give the same shape, they also mean the same.
struct QuantizedMatrix {
  TensorView codes;                         // int8 or fp8
  TensorView scales;                        // fp32
  std::optional<TensorView> zero_points{};  // int32, one or one a row; activations only
  std::optional<TensorView> row_sums{};     // int32 [rows]; a weight needs them to meet zero points
};

}  // namespace narrowbit
