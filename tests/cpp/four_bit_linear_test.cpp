// The product with a 4-bit weight, against sums in double.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "narrowbit/four_bit.hpp"
#include "support/each_isa.hpp"
#include "support/four_bit.hpp"

namespace narrowbit::test {
namespace {

class FourBitLinear : public EachIsa {};
INSTANTIATE_TEST_SUITE_P(, FourBitLinear, all_isas(), isa_name);

double input_noise(std::int64_t row, std::int64_t column) { return noise(row, column, 1); }

std::vector<double> all_values(std::int64_t rows, std::int64_t columns, const Values& values) {
  std::vector<double> all(rows * columns);
  for (std::int64_t i = 0; i < rows * columns; ++i) all[i] = values(i / columns, i % columns);
  return all;
}

// The output is fp32, so that its rounding hides nothing.
void expect_product(const FourBitTensors& weight, std::int64_t m, DType dtype,
                    const Values& values = input_noise, Layout layout = Layout::Dense) {
  const std::int64_t n = weight.shape.rows;
  const std::int64_t k = weight.shape.columns;
  const Tensor input = Tensor::input(dtype, {m, k}, values, layout);
  const Tensor bias = Tensor::input(
      dtype, {n}, [](auto, auto c) { return noise(0, c, 2); }, layout);
  const Tensor out = Tensor::output(DType::Float32, {m, n}, layout);
  linear_4bit({}, input, weight.matrix(), bias, out);

  const auto a = all_values(m, k, [&](auto r, auto c) { return input.at(r, c); });
  const auto w = all_values(n, k, [&](auto r, auto c) { return weight.value(r, c); });
  const auto product = [&](std::int64_t row, std::int64_t column) {
    double sum = bias.at(0, column);
    for (std::int64_t i = 0; i < k; ++i) sum += a[row * k + i] * w[column * k + i];
    return sum;
  };
  // Rounding errors add up like a random walk. With bf16 input the table may be rounded too.
  const bool may_round = dtype == DType::BFloat16 && weight.shape.format != FourBitFormat::Int4;
  const double relative = 0x1p-21 * std::sqrt(k + 1) + (may_round ? 0x1p-6 : 0);
  const auto tolerance = [&](std::int64_t row, std::int64_t column) {
    double squares = std::pow(bias.at(0, column), 2);
    for (std::int64_t i = 0; i < k; ++i) {
      const double term = a[row * k + i] * w[column * k + i];
      squares += term * term;
    }
    return relative * std::sqrt(squares);
  };
  EXPECT_TRUE(out.is_near(product, tolerance))
      << describe(weight.shape) << " by " << describe(input);
}

TEST_P(FourBitLinear, EveryRowCountUpToTheTiles) {
  for (const FourBitCase& shape : storage_cases(11, 192, 64)) {
    const FourBitTensors weight = FourBitTensors::random(shape);
    for (std::int64_t m = 0; m <= 34; ++m) {
      for (const DType dtype : kFloatTypes) expect_product(weight, m, dtype);
    }
  }
}

// Rows start at every place in a block, and end at every place in a step and just past a run.
TEST_P(FourBitLinear, EveryBlockSizeAndDepth) {
  for (std::int64_t size = 32; size <= 4096; size *= 2) {
    for (const std::int64_t k : {0, 1, 43, 96, 128, 160, 192, 224, 433, 4096, 4128, 4288, 8192}) {
      for (const FourBitCase& shape : storage_cases(k < 4096 ? 10 : 3, k, size)) {
        const FourBitTensors weight = FourBitTensors::random(shape);
        expect_product(weight, 1, DType::Float32);
        expect_product(weight, 2, DType::BFloat16);
        if (k < 4096 || size == 64) expect_product(weight, 33, DType::Float32);
      }
    }
  }
}

TEST_P(FourBitLinear, EveryWidthAndLayout) {
  for (const Layout layout : kLayouts) {
    for (const std::int64_t n : {0, 1, 2, 5, 17, 1031}) {
      for (const FourBitCase& shape : storage_cases(n, 160, 32)) {
        const FourBitTensors weight = FourBitTensors::random(shape);
        expect_product(weight, 3, DType::BFloat16, input_noise, layout);
        if (n < 100 || layout == Layout::Dense) {
          expect_product(weight, 35, DType::Float16, input_noise, layout);
        }
      }
    }
  }
}

// Each row of an identity matrix picks one weight, so no error can hide in a sum.
TEST_P(FourBitLinear, EachActivationMeetsItsOwnWeight) {
  constexpr std::int64_t kRows = 14;
  for (const FourBitCase& shape : storage_cases(9, 224, 32)) {
    const FourBitTensors weight = FourBitTensors::random(shape);
    for (std::int64_t first = 0; first < shape.columns; first += kRows) {
      const Values identity = [=](auto row, auto column) { return column == first + row; };
      const Values picked = [&](auto row, auto column) {
        return weight.value(column, first + row);
      };
      for (const DType dtype : kFloatTypes) {
        const Tensor out = Tensor::output(DType::Float32, {kRows, shape.rows});
        linear_4bit({}, Tensor::input(dtype, {kRows, shape.columns}, identity), weight.matrix(), {},
                    out);
        const double relative = dtype == DType::BFloat16 ? 0x1p-8 : 0;
        EXPECT_TRUE(
            out.is_near(picked, [&](auto r, auto c) { return relative * std::abs(picked(r, c)); }))
            << describe(shape) << " by " << to_string(dtype);
      }
    }
  }
}

TEST_P(FourBitLinear, NanStaysInItsRowOrColumn) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  FourBitTensors weight = FourBitTensors::random({FourBitFormat::Nf4, 9, 160, 32});
  weight.scales.set(0, 15, kNan);  // the first block of row 3
  weight.scales.set(0, 29, kNan);  // the last of row 5
  const Values values = [](auto r, auto c) {
    return r == 1 && c == 100 ? kNan : input_noise(r, c);
  };
  for (const DType dtype : kFloatTypes) {
    for (const std::int64_t m : {3, 33}) expect_product(weight, m, dtype, values);
  }
}

TEST_P(FourBitLinear, NamesItsKernel) {
  const auto name = [](std::int64_t m, std::int64_t k) {
    const Tensor input = Tensor::output(DType::Float32, {m, k});
    const Tensor out = Tensor::output(DType::Float32, {m, 4});
    const auto weight = FourBitTensors::empty({FourBitFormat::Fp4, 4, k, 64});
    EXPECT_FALSE(dequantizing_is_faster(input, weight.matrix(), out));
    return linear_4bit_kernel(input, weight.matrix(), out);
  };
  const std::string prefix = to_string(GetParam()) + " fp4 weight-only ";
  EXPECT_EQ(name(15, 160), prefix + "streamed");
  EXPECT_EQ(name(32, 160), prefix + "tiled");
  EXPECT_EQ(name(1, 161), prefix + "tiled");
  EXPECT_EQ(name(0, 160), "none");
}

}  // namespace
}  // namespace narrowbit::test
