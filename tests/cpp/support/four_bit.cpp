#include "support/four_bit.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>

namespace narrowbit::test {
namespace {

constexpr float kNf4[] = {-1.0F,
                          -0.6961928009986877F,
                          -0.5250730514526367F,
                          -0.39491748809814453F,
                          -0.28444138169288635F,
                          -0.18477343022823334F,
                          -0.09105003625154495F,
                          0.0F,
                          0.07958029955625534F,
                          0.16093020141124725F,
                          0.24611230194568634F,
                          0.33791524171829224F,
                          0.44070982933044434F,
                          0.5626170039176941F,
                          0.7229568362236023F,
                          1.0F};
constexpr float kFp4[] = {0, 1.0F / 192, 2.0F / 3, 1, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F};
constexpr int kFp4ByMagnitude[] = {0, 1, 6, 7, 4, 5, 2, 3};
constexpr std::uint32_t kNf4Thresholds[] = {
    0xBF591CD9, 0xBF1C5270, 0xBEEB8480, 0xBEADEA76, 0xBE703CEC, 0xBE0D38BC, 0xBD3A7871, 0x3D22FAFF,
    0x3DF64863, 0x3E5067E0, 0x3E9582D4, 0x3EC753F9, 0x3F006D03, 0x3F248DAF, 0x3F5C89D9};
constexpr std::uint32_t kFp4Thresholds[] = {0x3B2AAAB9, 0x3DB00000, 0x3E555555, 0x3E955555,
                                            0x3ED55556, 0x3F155550, 0x3F555555};

template <class Make>
FourBitTensors build(const FourBitCase& shape, const Make& make) {
  const bool is_int4 = shape.format == FourBitFormat::Int4;
  const std::int64_t across = shape.columns / shape.block_size;
  const std::int64_t runs =
      (shape.blocks() + shape.nested_block_size - 1) / shape.nested_block_size;
  return {shape,
          is_int4 ? make(DType::Int32, Shape{shape.rows, shape.columns / 8})
                  : make(DType::UInt8, Shape{(shape.count() + 1) / 2}),
          make(shape.scale_dtype, is_int4 ? Shape{shape.rows, across} : Shape{shape.blocks()}),
          make(DType::Int32, Shape{(shape.rows + 7) / 8, across}),
          make(DType::Float32, Shape{256}),
          make(DType::Float32, Shape{runs}),
          make(DType::Float32, Shape{1})};
}

int half_byte(double word, std::int64_t index) {
  return static_cast<int>(static_cast<std::int64_t>(word) >> (4 * index) & 15);
}

}  // namespace

float code_value(FourBitFormat format, int code) {
  if (format == FourBitFormat::Nf4) return kNf4[code];
  if (format == FourBitFormat::Fp4) return code < 8 ? kFp4[code] : -kFp4[code - 8];
  return static_cast<float>(code - 8);
}

std::vector<float> thresholds(FourBitFormat format) {
  const auto floats = [](const auto& all_bits) {
    std::vector<float> values;
    for (const std::uint32_t bits : all_bits) values.push_back(std::bit_cast<float>(bits));
    return values;
  };
  return format == FourBitFormat::Nf4 ? floats(kNf4Thresholds) : floats(kFp4Thresholds);
}

int code_of(FourBitFormat format, float value, float scale) {
  if (format == FourBitFormat::Int4) {
    const float quotient = value / scale;
    if (std::isnan(quotient)) return 8;
    return static_cast<int>(std::clamp(std::nearbyint(quotient), -8.0F, 7.0F)) + 8;
  }
  const float unit = value * (std::isfinite(1 / scale) ? 1 / scale : 0);
  const auto count_below = [](const auto& all_bits, float limit) {
    return static_cast<int>(std::ranges::count_if(
        all_bits, [=](std::uint32_t bits) { return std::bit_cast<float>(bits) < limit; }));
  };
  if (format == FourBitFormat::Nf4) return count_below(kNf4Thresholds, unit);
  return kFp4ByMagnitude[count_below(kFp4Thresholds, std::abs(unit))] + (unit < 0 ? 8 : 0);
}

std::string describe(const FourBitCase& shape) {
  constexpr const char* kNames[] = {"nf4 ", "fp4 ", "int4 "};
  return kNames[static_cast<int>(shape.format)] + std::to_string(shape.rows) + " x " +
         std::to_string(shape.columns) + " in blocks of " + std::to_string(shape.block_size) +
         ", " + to_string(shape.scale_dtype) + " scales" +
         (shape.has_zero_points ? ", zero points" : "");
}

std::vector<FourBitCase> storage_cases(std::int64_t rows, std::int64_t columns,
                                       std::int64_t block_size) {
  std::vector<FourBitCase> cases = {
      {FourBitFormat::Nf4, rows, columns, block_size, DType::UInt8},
      {FourBitFormat::Fp4, rows, columns, block_size, DType::Float32},
  };
  if (columns % block_size != 0) return cases;
  cases.push_back({FourBitFormat::Int4, rows, columns, block_size, DType::BFloat16});
  cases.push_back({FourBitFormat::Int4, rows, columns, block_size, DType::Float16, true});
  return cases;
}

FourBitTensors FourBitTensors::empty(const FourBitCase& shape) {
  return build(shape, [](DType dtype, const Shape& sizes) { return Tensor::output(dtype, sizes); });
}

FourBitTensors FourBitTensors::random(const FourBitCase& shape) {
  std::uint64_t seed = 100;
  return build(shape, [&](DType dtype, const Shape& sizes) {
    ++seed;
    return Tensor::input(dtype, sizes, [&](auto row, auto column) {
      const double value = noise(row, column, seed);
      if (dtype == DType::UInt8) return 128 * (value + 1);
      return dtype == DType::Int32 ? 0x1p31 * value : value;
    });
  });
}

FourBitTensors FourBitTensors::quantized(const FourBitCase& shape, const Tensor& input) {
  FourBitTensors tensors = empty(shape);
  const std::size_t bytes = quantize_4bit_workspace_bytes(tensors.matrix());
  std::vector<std::byte> workspace(bytes + 1);
  quantize_4bit({nullptr, workspace.data() + 1, bytes}, input, tensors.matrix());
  return tensors;
}

FourBitMatrix FourBitTensors::matrix() const {
  FourBitMatrix matrix{shape.format, shape.rows, shape.columns, shape.block_size, codes, scales};
  if (shape.scale_dtype == DType::UInt8) {
    matrix.nested = {nested_table, nested_scales, nested_offset, shape.nested_block_size};
  }
  if (shape.has_zero_points) matrix.zero_points = zero_points;
  return matrix;
}

bool FourBitTensors::is_untouched() const {
  return codes.is_untouched() && scales.is_untouched() && nested_table.is_untouched() &&
         nested_scales.is_untouched() && nested_offset.is_untouched();
}

float FourBitTensors::value(std::int64_t row, std::int64_t column) const {
  if (shape.format == FourBitFormat::Int4) {
    const std::int64_t group = column / shape.block_size;
    const int zero = shape.has_zero_points ? half_byte(zero_points.at(row / 8, group), row % 8) : 8;
    const int code = half_byte(codes.at(row, column / 8), column % 8);
    return static_cast<float>(code - zero) * scales.float_at(row, group);
  }
  const std::int64_t index = row * shape.columns + column;
  const std::int64_t block = index / shape.block_size;
  float scale = scales.float_at(0, block);
  if (shape.scale_dtype == DType::UInt8) {
    scale = nested_table.float_at(0, static_cast<std::int64_t>(scale)) *
                nested_scales.float_at(0, block / shape.nested_block_size) +
            nested_offset.float_at(0, 0);
  }
  return code_value(shape.format, half_byte(codes.at(0, index / 2), 1 - index % 2)) * scale;
}

}  // namespace narrowbit::test
