// To 4 bits and back, bit for bit.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "narrowbit/four_bit.hpp"
#include "support/each_isa.hpp"
#include "support/four_bit.hpp"

namespace narrowbit::test {
namespace {

using Limits = std::numeric_limits<float>;
using enum FourBitFormat;

class FourBit : public EachIsa {};
INSTANTIATE_TEST_SUITE_P(, FourBit, all_isas(), isa_name);

// NaN wins.
float larger_magnitude(float amax, float value) {
  return std::isnan(amax) || std::abs(value) < amax ? amax : std::abs(value);
}

void expect_nested(const FourBitTensors& out, const std::vector<float>& scales) {
  double sum = 0;
  for (const float scale : scales) sum += std::isfinite(scale) ? scale : 0;
  const double mean = scales.empty() ? 0 : sum / static_cast<double>(scales.size());
  EXPECT_TRUE(out.nested_offset.is_near([&](auto, auto) { return mean; },
                                        [&](auto, auto) { return mean * 0x1p-23 + 0x1p-149; }));
  const float offset = out.nested_offset.float_at(0, 0);
  std::vector<float> amax(out.nested_scales.columns());
  for (std::size_t i = 0; i < scales.size(); ++i) {
    amax[i / 256] = larger_magnitude(amax[i / 256], scales[i] - offset);
  }
  EXPECT_TRUE(out.nested_scales.holds([&](auto, auto run) { return amax[run]; }));
  std::vector<float> table(256);
  for (int i = 0; i < 256; ++i) table[i] = out.nested_table.float_at(0, i);
  EXPECT_TRUE(out.scales.holds([&](auto, auto block) {
    const float reciprocal = 1 / amax[block / 256];
    const float unit = (scales[block] - offset) * (std::isfinite(reciprocal) ? reciprocal : 0);
    int index = 0;
    for (int i = 0; i < 255; ++i) {
      const float border = (table[i] + table[i + 1]) * 0.5F;
      if (unit > border || (unit == border && i % 2 == 1)) index = i + 1;
    }
    return index;
  }));
}

void expect_quantized(const FourBitCase& shape, DType dtype, const Values& values) {
  SCOPED_TRACE(describe(shape) + " from " + to_string(dtype));
  const Tensor input = Tensor::input(dtype, {shape.count()}, values);
  const FourBitTensors out = FourBitTensors::quantized(shape, input);
  std::vector<float> scales(shape.blocks());
  for (std::int64_t i = 0; i < shape.count(); ++i) {
    float& amax = scales[i / shape.block_size];
    amax = larger_magnitude(amax, input.float_at(0, i));
  }
  const auto code = [&](std::int64_t i) -> std::uint32_t {
    if (i == shape.count()) return code_of(shape.format, 0, 1);
    return code_of(shape.format, input.float_at(0, i), scales[i / shape.block_size]);
  };
  if (shape.format == Int4) {
    for (float& scale : scales) {
      scale = static_cast<float>(rounded(scale / 7.5F, shape.scale_dtype));
      if (scale == 0) scale = 1;
    }
    EXPECT_TRUE(out.codes.holds([&](auto row, auto column) {
      std::uint32_t word = 0;
      for (int i = 0; i < 8; ++i) word |= code(row * shape.columns + column * 8 + i) << (4 * i);
      return static_cast<std::int32_t>(word);
    }));
  } else {
    EXPECT_TRUE(out.codes.holds([&](auto, auto i) { return code(2 * i) << 4 | code(2 * i + 1); }));
  }
  if (shape.scale_dtype == DType::UInt8) {
    expect_nested(out, scales);
  } else {
    EXPECT_TRUE(out.scales.holds(
        [&](auto row, auto column) { return scales[row * out.scales.columns() + column]; }));
  }
}

double varied(std::int64_t /*row*/, std::int64_t i) {
  return noise(0, i, 1) * std::exp(3 * noise(0, i / 32, 2));
}

TEST_P(FourBit, QuantizesEveryBlockSizeAndDType) {
  for (std::int64_t size = 32; size <= 4096; size *= 2) {
    for (const DType dtype : kFloatTypes) {
      expect_quantized({Nf4, 3, 2 * size + 43, size}, dtype, varied);
      expect_quantized({Fp4, 1, 4096 + 33, size, DType::UInt8}, dtype, varied);
      expect_quantized({Int4, 3, size, size, dtype}, dtype, varied);
      expect_quantized({Int4, 2, 3 * size, size, dtype}, DType::Float32, varied);
    }
  }
}

TEST_P(FourBit, QuantizesEveryShortLength) {
  for (std::int64_t count = 0; count <= 130; ++count) {
    expect_quantized({Nf4, 1, count, 32, DType::UInt8}, DType::BFloat16, varied);
    expect_quantized({Fp4, count, 1, 64}, DType::Float32, varied);
  }
  expect_quantized({Int4, 0, 64, 32}, DType::Float32, varied);
  expect_quantized({Int4, 5, 0, 32}, DType::Float32, varied);
}

TEST_P(FourBit, ThresholdsAndTheirNeighboursFallOnTheRightSide) {
  for (const FourBitFormat format : kFourBitFormats) {
    std::vector<float> borders = {0.5F, 1.5F, 2.5F, 3.5F, 4.5F, 5.5F, 6.5F};
    if (format != Int4) borders = thresholds(format);
    borders.push_back(0);
    // The first value gives the block a scale of 1.
    std::vector<float> values = {format == Int4 ? -7.5F : 1.0F, format == Int4 ? 7.5F : -1.0F};
    for (const float border : borders) {
      for (const float value :
           {std::nextafter(border, -9.0F), border, std::nextafter(border, 9.0F)}) {
        values.insert(values.end(), {value, -value});
      }
    }
    expect_quantized({format, 1, 128, 128}, DType::Float32,
                     [&](auto, auto i) { return values[i % values.size()]; });
  }
}

TEST_P(FourBit, ExtremeBlocksLeaveTheirNeighboursAlone) {
  const float extremes[] = {
      0,        -0.0F, Limits::denorm_min(), 0x1p-129F,          0x1p-127F,
      0x1p-24F, 1e6F,  Limits::max(),        Limits::infinity(), Limits::quiet_NaN()};
  for (const float extreme : extremes) {
    SCOPED_TRACE(extreme);
    const Values values = [=](auto, auto i) {
      if (i / 32 != 2) return varied(0, i);
      return std::isfinite(extreme) ? extreme * noise(0, i, 3) : (i == 77 ? -extreme : 0.5);
    };
    for (const DType dtype : kFloatTypes) {
      expect_quantized({Nf4, 1, 159, 32}, dtype, values);
      expect_quantized({Nf4, 1, 95, 32, DType::UInt8}, dtype, values);
      expect_quantized({Fp4, 1, 159, 32}, dtype, values);
      expect_quantized({Int4, 1, 160, 32, dtype}, DType::Float32, values);
    }
  }
}

TEST_P(FourBit, NestsScalesInRunsOf256) {
  expect_quantized({Nf4, 601, 33, 32, DType::UInt8}, DType::Float32, varied);
  expect_quantized({Nf4, 300, 32, 32, DType::UInt8}, DType::Float32, [](auto, auto) { return 3; });
}

// Scales of 1 + border and 1 - border have a mean of 1, and the borders come back exactly wherever
// they have few enough bits.
TEST_P(FourBit, NestedTiesTakeTheEvenCode) {
  const Tensor table =
      FourBitTensors::quantized({Nf4, 0, 0, 32, DType::UInt8}, Tensor::output(DType::Float32, {0}))
          .nested_table;
  std::vector<float> scales = {0, 2};
  int ties[2] = {};
  for (int i = 128; i < 255; ++i) {
    const float border = (table.float_at(0, i) + table.float_at(0, i + 1)) * 0.5F;
    if (1 + border - 1 != border) continue;
    scales.insert(scales.end(), {1 + border, 1 - border});
    ++ties[i % 2];
  }
  ASSERT_GT(std::min(ties[0], ties[1]), 0);
  expect_quantized({Nf4, std::ssize(scales), 32, 32, DType::UInt8}, DType::Float32,
                   [&](auto, auto i) { return scales[i / 32]; });
}

TEST(FourBitTables, TheNestedTableHasItsDefinedBits) {
  const Tensor table =
      FourBitTensors::quantized({Nf4, 1, 1, 32, DType::UInt8}, Tensor::vector(DType::Float32, {1}))
          .nested_table;
  std::vector<float> expected = {0, 1};
  for (int e = 0; e <= 6; ++e) {
    const int n = 1 << e;
    const float step = (1 - 0.1F) / static_cast<float>(n);
    const auto edge = [=](int j) {
      return j < (n + 1) / 2 ? std::fma(step, static_cast<float>(j), 0.1F)
                             : std::fma(-step, static_cast<float>(n - j), 1.0F);
    };
    for (int j = 0; j < n; ++j) {
      const float magnitude = (edge(j) + edge(j + 1)) / 2 * static_cast<float>(std::pow(10, e - 6));
      expected.insert(expected.end(), {magnitude, -magnitude});
    }
  }
  std::ranges::sort(expected);
  EXPECT_TRUE(table.holds([&](auto, auto i) { return expected[i]; }));
  const auto bits = [&](int i) { return std::bit_cast<std::uint32_t>(table.float_at(0, i)); };
  EXPECT_EQ(bits(0), 0xBF7E3333);
  EXPECT_EQ(bits(127), 0);
  EXPECT_EQ(bits(128), 0x3513A3B7);
  EXPECT_EQ(bits(254), 0x3F7E3333);
  EXPECT_EQ(bits(255), 0x3F800000);
}

TEST(FourBitTables, StoredTablesHaveNoNegativeZero) {
  for (const FourBitFormat format : kFourBitFormats) {
    const Tensor out = Tensor::output(DType::Float32, {16});
    write_4bit_table({}, format, out);
    EXPECT_TRUE(out.holds([=](auto, auto code) {
      return format == Fp4 && code == 8 ? 0 : code_value(format, static_cast<int>(code));
    }));
  }
}

void expect_dequantized(const FourBitTensors& tensors, DType dtype) {
  const Tensor out = Tensor::output(dtype, {tensors.shape.rows, tensors.shape.columns});
  dequantize_4bit({}, tensors.matrix(), out);
  EXPECT_TRUE(out.holds([&](auto row, auto column) { return tensors.value(row, column); }))
      << describe(tensors.shape);
}

TEST_P(FourBit, DequantizesEveryBlockSizeAndStorage) {
  int turn = 0;
  for (std::int64_t size = 32; size <= 4096; size *= 2) {
    for (const std::int64_t columns : {3 * size, size + 11}) {
      for (const FourBitCase& shape : storage_cases(size <= 512 ? 19 : 3, columns, size)) {
        expect_dequantized(FourBitTensors::random(shape), kFloatTypes[turn++ % 3]);
      }
      ++turn;
    }
  }
}

TEST_P(FourBit, DequantizesEveryShortLength) {
  for (std::int64_t count = 0; count <= 130; ++count) {
    for (const FourBitCase& shape : storage_cases(1, count, 32)) {
      expect_dequantized(FourBitTensors::random(shape), kFloatTypes[count % 3]);
    }
  }
}

TEST_P(FourBit, DequantizesWithAnyNestedBlockSize) {
  for (const std::int64_t run : {1, 8, 32, 256, 4096}) {
    const FourBitCase shape{Nf4, 600, 33, 32, DType::UInt8, false, run};
    expect_dequantized(FourBitTensors::random(shape), DType::Float32);
  }
}

TEST_P(FourBit, DequantizesExtremeScales) {
  FourBitTensors tensors = FourBitTensors::random({Fp4, 6, 64, 64});
  tensors.scales =
      Tensor::vector(DType::Float32, {0, 0x1p-140, 1e5, Limits::max(), HUGE_VAL, std::nan("")});
  for (const DType dtype : kFloatTypes) expect_dequantized(tensors, dtype);
}

}  // namespace
}  // namespace narrowbit::test
