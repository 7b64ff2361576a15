// Scales that several rows share, and dequantization at every granularity.
#include <algorithm>
#include <cmath>

#include "narrowbit/quantize.hpp"
#include "support/each_isa.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {
namespace {

using std::int64_t;

// Each block has a range of its own.
double weight(int64_t row, int64_t column) {
  return std::ldexp(noise(row, column, 1), static_cast<int>(row / 128 * 3 - column / 128));
}

float amax(const Tensor& input, int64_t top, int64_t left, int64_t edge) {
  float largest = 0;
  for (int64_t r = top; r < std::min(top + edge, input.rows()); ++r) {
    for (int64_t c = left; c < std::min(left + edge, input.columns()); ++c) {
      largest = std::max(largest, std::abs(input.float_at(r, c)));
    }
  }
  return largest;
}

using SharedScales = EachIsa;
INSTANTIATE_TEST_SUITE_P(, SharedScales, all_isas(), isa_name);

TEST_P(SharedScales, BlocksEndAtMultiplesOf128) {
  for (int i = 0; i < 4; ++i) {
    const DType dtype = kCodeTypes[i % 3];
    const Tensor input = Tensor::input(kFloatTypes[i % 3], {150, 261}, weight, kLayouts[i]);
    const Tensor codes = Tensor::output(dtype, {150, 261}, kLayouts[3 - i]);
    const Tensor scales = Tensor::output(DType::Float32, {2, 3}, kLayouts[i]);
    quantize_blocks({}, input, codes, scales);
    EXPECT_TRUE(scales.holds(
        [&](auto r, auto c) { return amax(input, r * 128, c * 128, 128) / max_code(dtype); }));
    EXPECT_TRUE(codes.holds(
        [&](auto r, auto c) { return input.float_at(r, c) / scales.float_at(r / 128, c / 128); }));
  }
}

TEST_P(SharedScales, NanShowsOnlyInItsOwnBlock) {
  Tensor input = Tensor::input(DType::Float32, {130, 130}, [](auto, auto) { return 448; });
  input.set(129, 5, std::nan(""));
  const Tensor scales = Tensor::output(DType::Float32, {2, 2});
  quantize_blocks({}, input, Tensor::output(DType::Float8E4M3, {130, 130}), scales);
  EXPECT_TRUE(scales.holds([](auto r, auto c) { return r == 1 && c == 0 ? std::nan("") : 1; }));
}

TEST_P(SharedScales, TensorScaleFindsTheLargestValueAnywhere) {
  const Shape shape = {12, 4200};
  for (int i = 0; i < 4; ++i) {
    const DType dtype = kCodeTypes[i % 3];
    Tensor input = Tensor::input(kFloatTypes[i % 3], shape, weight, kLayouts[i]);
    input.set(i % 2 == 0 ? 0 : 11, i < 2 ? 0 : 4199, -3);
    const Tensor codes = Tensor::output(dtype, shape, kLayouts[i]);
    const Tensor scale = Tensor::output(DType::Float32, {1});
    quantize_tensor({}, input, codes, scale);
    const float expected = 3 / max_code(dtype);
    EXPECT_TRUE(scale.holds([&](auto, auto) { return expected; }));
    EXPECT_TRUE(codes.holds([&](auto r, auto c) { return input.float_at(r, c) / expected; }));
  }
}

TEST_P(SharedScales, AnEmptyTensorGetsAScaleOfOne) {
  for (const Shape& shape : {Shape{0, 8}, Shape{8, 0}}) {
    const Tensor scale = Tensor::output(DType::Float32, {1});
    quantize_tensor({}, Tensor::input(DType::Float32, shape, weight),
                    Tensor::output(DType::Int8, shape), scale);
    EXPECT_TRUE(scale.holds([](auto, auto) { return 1; }));
  }
}

double some_code(int64_t row, int64_t column) { return 140 * noise(row, column, 2); }
double some_scale(int64_t row, int64_t column) { return 1.5 + noise(row, column, 3); }

using Dequantize = EachIsa;
INSTANTIATE_TEST_SUITE_P(, Dequantize, all_isas(), isa_name);

TEST_P(Dequantize, AppliesEveryGranularity) {
  const Shape shape = {131, 270};
  int turn = 0;
  for (const DType dtype : kCodeTypes) {
    for (const Shape& grid : {Shape{1, 1}, Shape{131, 1}, Shape{131, 3}, Shape{2, 3}}) {
      ++turn;
      const Tensor codes = Tensor::input(dtype, shape, some_code, kLayouts[turn / 3 % 4]);
      const Tensor scales = Tensor::input(DType::Float32, grid, some_scale, kLayouts[turn % 4]);
      const Tensor out = Tensor::output(kFloatTypes[turn % 3], shape, kLayouts[turn / 2 % 4]);
      dequantize({}, {codes, scales}, out);
      EXPECT_TRUE(out.holds([&](int64_t r, int64_t c) {
        const int64_t scale_row = grid[0] == shape[0] ? r : r / 128 % grid[0];
        return codes.float_at(r, c) * scales.float_at(scale_row, c / 128 % grid[1]);
      }));
    }
  }
}

TEST_P(Dequantize, SubtractsZeroPointsOnLongRows) {
  const Tensor codes = Tensor::input(DType::Int8, {3, 4111}, some_code);
  const Tensor scales = Tensor::input(DType::Float32, {3}, some_scale);
  const Tensor zero_points = Tensor::vector(DType::Int32, {-128, 5, 70000});
  const Tensor out = Tensor::output(DType::Float32, {3, 4111});
  dequantize({}, {codes, scales, zero_points}, out);
  EXPECT_TRUE(out.holds(
      [&](auto r, auto c) { return (codes.at(r, c) - zero_points.at(0, r)) * scales.at(0, r); }));
}

}  // namespace
}  // namespace narrowbit::test
