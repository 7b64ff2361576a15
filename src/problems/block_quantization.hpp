// Quantization with scales that several rows share, and the way back to floats.
#pragma once

#include <cstdint>

#include "formats/arithmetic.hpp"
#include "formats/codes.hpp"
#include "formats/coding.hpp"
#include "problems/matrix.hpp"

namespace narrowbit {

// One symmetric_coding for each 128x128 block. Not empty.
struct BlockQuantization {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Matrix input;
  Matrix codes;
  Matrix scales;
  ScaleFormula formula;
};

// Writes the scale of one symmetric_coding over the whole input, which may be empty.
struct TensorScale {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Matrix input;
  float* scale = nullptr;
  ScaleFormula formula;
};

// Not empty.
struct Dequantization {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Matrix codes;
  ScaleGrid scales;
  IntegerVector zero_points;
  Matrix out;

  [[nodiscard]] NARROWBIT_INLINE float value(std::int64_t row, std::int64_t column) const {
    const std::uint8_t code =
        static_cast<const std::uint8_t*>(codes.data)[codes.offset(row, column)];
    return (decode_code(code, codes.dtype) - static_cast<float>(zero_points.at(row))) *
           scales.at(row, column >> kBlockShift);
  }
};

}  // namespace narrowbit
