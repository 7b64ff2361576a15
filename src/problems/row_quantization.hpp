// Every quantizer whose scale belongs to a row, or to a run of columns, as one problem.
#pragma once

#include <cstdint>

#include "formats/arithmetic.hpp"
#include "formats/coding.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

// Rows are indexed (outer, inner), and numbered outer * inner_count + inner.
struct RowIndex {
  std::int64_t outer = 0;
  std::int64_t inner = 0;
};

template <class T>
struct Rows {
  T* data = nullptr;
  std::int64_t outer_stride = 0;
  std::int64_t inner_stride = 0;
  std::int64_t column_stride = 1;

  [[nodiscard]] NARROWBIT_INLINE std::int64_t offset(RowIndex row) const {
    return row.outer * outer_stride + row.inner * inner_stride;
  }
};

enum class ScaleSource : std::uint8_t { Symmetric, Asymmetric, GivenDivisor, GivenReciprocal };

// The range of a row's smoothed values.
struct RowRange {
  float amax = 0;  // NaN if any value is
  float low = 0;   // `low` and `high` are needed for ScaleSource::Asymmetric only
  float high = 0;
};

struct ExpertChoice {
  Rows<const void> ids;  // null: no experts
  bool ids_are_int64 = false;
  const std::int32_t* map = nullptr;
  std::int64_t map_size = 0;
  std::int64_t count = 1;
  std::int64_t smoothing_stride = 0;  // between two experts' vectors

  [[nodiscard]] NARROWBIT_INLINE std::int64_t id_at(std::int64_t offset) const {
    return ids_are_int64 ? static_cast<const std::int64_t*>(ids.data)[offset]
                         : static_cast<const std::int32_t*>(ids.data)[offset];
  }

  [[nodiscard]] NARROWBIT_INLINE std::int64_t resolve(std::int64_t id) const {
    if (map != nullptr) id = id >= 0 && id < map_size ? map[id] : -1;
    return id >= 0 && id < count ? id : -1;
  }
};

// There is at least one row, but a row may have no columns. For each row that has an `expert`:
// multiply by its smoothing vector, find the range, take its `coding`, `encode_value` each column
// and `store_scale`.
struct RowQuantization {
  std::int64_t outer_count = 0;
  std::int64_t inner_count = 1;
  std::int64_t columns = 0;
  DType input_dtype = DType::Float32;
  DType code_dtype = DType::Int8;
  Rows<const void> input;
  Rows<const float> smoothing;  // may be null
  Rows<std::uint8_t> codes;
  Rows<float> scales;                   // may be null when the scales are given
  std::int32_t* zero_points = nullptr;  // laid out like `scales`; ScaleSource::Asymmetric only
  bool interleaved = false;             // no strides give the memory order of the rows of `codes`

  ScaleSource source = ScaleSource::Symmetric;
  ScaleFormula formula;
  bool truncates = false;
  Rows<const float> given_scales;
  const std::int32_t* given_zero_point = nullptr;

  ExpertChoice experts;
  const std::int32_t* row_limit = nullptr;
  std::int64_t row_limit_factor = 1;

  [[nodiscard]] NARROWBIT_INLINE std::int64_t rows() const { return outer_count * inner_count; }

  // Reads the tensors' memory, as do the functions below.
  [[nodiscard]] NARROWBIT_INLINE std::int64_t active_rows() const {
    if (row_limit == nullptr) return rows();
    return clamped<std::int64_t>(*row_limit * row_limit_factor, 0, rows());
  }

  [[nodiscard]] NARROWBIT_INLINE RowIndex index(std::int64_t row) const {
    if (inner_count == 1) return {row, 0};
    const std::int64_t outer = row / inner_count;
    return {outer, row - outer * inner_count};
  }

  // Negative for a row that must stay unwritten.
  [[nodiscard]] NARROWBIT_INLINE std::int64_t expert(RowIndex row) const {
    return experts.ids.data == nullptr ? 0
                                       : experts.resolve(experts.id_at(experts.ids.offset(row)));
  }

  [[nodiscard]] NARROWBIT_INLINE const float* smoothing_row(RowIndex row,
                                                            std::int64_t expert) const {
    if (smoothing.data == nullptr) return nullptr;
    return smoothing.data + smoothing.offset(row) + expert * experts.smoothing_stride;
  }

  [[nodiscard]] NARROWBIT_INLINE Coding coding(RowIndex row, const RowRange& range) const {
    if (source == ScaleSource::Symmetric) return symmetric_coding(range.amax, formula);
    if (source == ScaleSource::Asymmetric) {
      return asymmetric_coding(range.amax, range.low, range.high);
    }
    const float scale = given_scales.data[given_scales.offset(row)];
    Coding given = source == ScaleSource::GivenDivisor
                       ? dividing_coding(scale)
                       : reciprocal_coding(scale, given_zero_point ? *given_zero_point : 0);
    // Saturated codes would hide NaN and infinity from the matmul that follows.
    if (!is_finite(range.amax)) given.scale = quiet_nan();
    return given;
  }

  NARROWBIT_INLINE void store_scale(RowIndex row, const Coding& coding) const {
    if (scales.data == nullptr) return;
    const std::int64_t slot = interleaved ? rows_before(row) : scales.offset(row);
    scales.data[slot] = coding.scale;
    if (zero_points != nullptr) zero_points[slot] = coding.zero_point;
  }

  // How many rows of `codes` start at a lower address.
  [[nodiscard]] NARROWBIT_INLINE std::int64_t rows_before(RowIndex row) const {
    std::int64_t count = 0;
    for (std::int64_t inner = 0; inner < inner_count; ++inner) {
      const std::int64_t gap = codes.offset(row) - inner * codes.inner_stride;
      if (gap > 0) count += smaller(ceil_div(gap, codes.outer_stride), outer_count);
    }
    return count;
  }
};

}  // namespace narrowbit
