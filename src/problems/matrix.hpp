// Checked operands as kernels see them: pointers and strides in elements, with any alignment that
// the element type allows.
#pragma once

#include <cstdint>

#include "formats/arithmetic.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

struct Matrix {
  void* data = nullptr;
  DType dtype = DType::Float32;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;

  [[nodiscard]] NARROWBIT_INLINE std::int64_t offset(std::int64_t row, std::int64_t column) const {
    return row * row_stride + column * column_stride;
  }
};

inline constexpr int kBlockShift = 7;  // log2 of kBlockSize

// The scales of a matrix at any granularity: a stride is 0 where the scale does not vary.
struct ScaleGrid {
  const float* data = nullptr;  // null means a scale of 1
  std::int64_t row_stride = 0;
  std::int64_t block_stride = 0;  // between runs of 128 columns
  int row_shift = 0;              // kBlockShift where 128 rows share a scale

  [[nodiscard]] NARROWBIT_INLINE const float* address(std::int64_t row, std::int64_t block) const {
    return data + (row >> row_shift) * row_stride + block * block_stride;
  }

  [[nodiscard]] NARROWBIT_INLINE float at(std::int64_t row, std::int64_t block = 0) const {
    return data == nullptr ? 1.0F : *address(row, block);
  }
};

struct IntegerVector {
  const std::int32_t* data = nullptr;  // null means 0
  std::int64_t stride = 0;

  [[nodiscard]] NARROWBIT_INLINE std::int32_t at(std::int64_t index) const {
    return data == nullptr ? 0 : data[index * stride];
  }
};

}  // namespace narrowbit
