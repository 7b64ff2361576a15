// 4-bit matrices for tests, and the formats from their definitions, with no code of the library's.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "narrowbit/four_bit.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {

inline constexpr FourBitFormat kFourBitFormats[] = {FourBitFormat::Nf4, FourBitFormat::Fp4,
                                                    FourBitFormat::Int4};

float code_value(FourBitFormat format, int code);
// Ascending: between NF4's values, or between FP4's magnitudes.
std::vector<float> thresholds(FourBitFormat format);
int code_of(FourBitFormat format, float value, float scale);

struct FourBitCase {
  FourBitFormat format;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t block_size;
  DType scale_dtype = DType::Float32;  // UInt8 means nested
  bool has_zero_points = false;
  std::int64_t nested_block_size = 256;

  [[nodiscard]] std::int64_t count() const { return rows * columns; }
  [[nodiscard]] std::int64_t blocks() const { return (count() + block_size - 1) / block_size; }
};

std::string describe(const FourBitCase& shape);

// Every way to store scales and zero points that these sizes allow.
std::vector<FourBitCase> storage_cases(std::int64_t rows, std::int64_t columns,
                                       std::int64_t block_size);

// The tensors that a case does not use are left out of `matrix()`.
struct FourBitTensors {
  FourBitCase shape;
  Tensor codes;
  Tensor scales;
  Tensor zero_points;
  Tensor nested_table;
  Tensor nested_scales;
  Tensor nested_offset;

  // As Tensor::output.
  static FourBitTensors empty(const FourBitCase& shape);
  // As Tensor::input, with arbitrary finite contents.
  static FourBitTensors random(const FourBitCase& shape);
  // By the library, with a workspace of just the size that it asks for, at an odd address.
  static FourBitTensors quantized(const FourBitCase& shape, const Tensor& input);

  [[nodiscard]] FourBitMatrix matrix() const;
  [[nodiscard]] bool is_untouched() const;
  [[nodiscard]] float value(std::int64_t row, std::int64_t column) const;
};

}  // namespace narrowbit::test
