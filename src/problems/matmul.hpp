// out[m, n] = a[m, k] * weight[n, k]^T, with scales, zero points and bias.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/arithmetic.hpp"
#include "formats/floats.hpp"
#include "problems/four_bit.hpp"
#include "problems/matrix.hpp"

namespace narrowbit {

// The one epilogue. Its order of operations is what makes int8 results equal on every back end.
NARROWBIT_INLINE float scale_sum(float sum, float a_scale, float weight_scale, float bias) {
  return fmaf(a_scale, weight_scale * sum, bias);
}

NARROWBIT_INLINE float remove_zero_point(std::int32_t sum, std::int32_t zero_point,
                                         std::int32_t weight_row_sum) {
  return static_cast<float>(sum - std::int64_t{zero_point} * weight_row_sum);
}

// m and n are positive; k may be 0. The operands are int8 and int8, fp8 and fp8, or any float and
// either (weight-only, where `a_scales` is null). Or they are any float and `four_bit`: both scale
// grids are then null, and `weight` is its bytes as uint8 rows of k / 2.
struct Matmul {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Matrix a;
  Matrix weight;
  Matrix out;
  Matrix bias;  // one row; may be null
  ScaleGrid a_scales;
  ScaleGrid weight_scales;
  IntegerVector zero_points;  // of a's rows; int8 operands only
  IntegerVector weight_row_sums;
  FourBitValues four_bit;

  [[nodiscard]] NARROWBIT_INLINE bool is_four_bit() const { return weight.dtype == DType::UInt8; }

  // If so, the result is the sum over runs of 128 of partial sum * a_scale * weight_scale, plus
  // bias. Never for int8 activations.
  [[nodiscard]] NARROWBIT_INLINE bool scales_vary_along_k() const {
    return a_scales.block_stride != 0 || weight_scales.block_stride != 0;
  }

  [[nodiscard]] NARROWBIT_INLINE bool is_weight_only() const { return a.dtype != weight.dtype; }

  [[nodiscard]] NARROWBIT_INLINE float bias_at(std::int64_t column) const {
    return bias.data == nullptr ? 0.0F : load_float(bias.data, bias.dtype, bias.offset(0, column));
  }

  [[nodiscard]] NARROWBIT_INLINE float result(std::int64_t row, std::int64_t column,
                                              float sum) const {
    if (scales_vary_along_k()) return sum + bias_at(column);
    return scale_sum(sum, a_scales.at(row), weight_scales.at(column), bias_at(column));
  }

  [[nodiscard]] NARROWBIT_INLINE float result(std::int64_t row, std::int64_t column,
                                              std::int32_t sum) const {
    if (zero_points.data == nullptr) return result(row, column, static_cast<float>(sum));
    return result(row, column,
                  remove_zero_point(sum, zero_points.at(row), weight_row_sums.at(column)));
  }
};

}  // namespace narrowbit
