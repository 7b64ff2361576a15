#include "ops/rounding.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "support/each_isa.hpp"
#include "support/refusal.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {
namespace {

using std::int64_t;

Tensor floats(const Shape& shape, const Values& values) {
  return Tensor::input(DType::Float32, shape, values);
}

// Cubing gives the heavy tails that make clipping pay.
double weights(int64_t row, int64_t column) { return std::pow(noise(row, column, 1), 3); }
double positive(int64_t row, int64_t column) { return 0.1 + 0.05 * noise(row, column, 2); }
double small(int64_t row, int64_t column) { return 0.2 * noise(row, column, 3); }

float nearest(float quotient) { return std::rint(std::clamp(quotient, -8.0F, 7.0F)); }

// The best scale of `size` inputs from `first`, and its error.
std::pair<float, float> searched(const Tensor& weight, const Tensor& importance, int64_t first,
                                 int64_t size, int64_t output) {
  float amax = 0;
  for (int64_t j = first; j < first + size; ++j) {
    amax = std::max(amax, std::abs(weight.float_at(j, output)));
  }
  std::pair best{0.0F, std::numeric_limits<float>::infinity()};
  for (int candidate = 0; candidate <= 20; ++candidate) {
    const float scale = amax * ((1.0F - 0.5F * static_cast<float>(candidate) / 20) / 7);
    float error = 0;
    for (int64_t j = first; j < first + size; ++j) {
      const float value = weight.float_at(j, output);
      const float miss = value - nearest(value * (1 / scale)) * scale;
      error += miss * miss * importance.float_at(0, j);
    }
    if (error < best.second) best = {scale, error};
  }
  return best;
}

using Int4Rounding = EachIsa;
INSTANTIATE_TEST_SUITE_P(, Int4Rounding, all_isas(), isa_name);

TEST_P(Int4Rounding, ScalesAreTheBestCandidatesBitForBit) {
  constexpr int64_t kSize = 32;
  for (const Shape& shape : {Shape{1, 1}, Shape{3, 70}, Shape{2, 192}}) {
    const Tensor weight = floats({shape[0] * kSize, shape[1]}, weights);
    const Tensor importance = floats({shape[0] * kSize}, positive);
    const Tensor scales = Tensor::output(DType::Float32, shape);
    const Tensor errors = Tensor::output(DType::Float32, shape);
    search_int4_scales({}, weight, importance, scales, errors);
    const auto best = [&](int64_t group, int64_t output) {
      return searched(weight, importance, group * kSize, kSize, output);
    };
    EXPECT_TRUE(scales.holds([&](int64_t g, int64_t n) { return best(g, n).first; }));
    EXPECT_TRUE(errors.holds([&](int64_t g, int64_t n) { return best(g, n).second; }));
  }
}

TEST_P(Int4Rounding, AGroupOfZerosGetsAPositiveScaleAndNoError) {
  const Tensor scales = Tensor::output(DType::Float32, {1, 1});
  const Tensor errors = Tensor::output(DType::Float32, {1, 1});
  search_int4_scales({}, floats({32, 1}, [](auto, auto) { return 0.0; }), floats({32}, positive),
                     scales, errors);
  EXPECT_GT(scales.at(0, 0), 0);
  EXPECT_EQ(errors.at(0, 0), 0);
}

TEST_P(Int4Rounding, EachInputMakesUpForThoseBeforeIt) {
  for (const Shape& shape : {Shape{1, 1}, Shape{37, 70}, Shape{64, 129}}) {
    const int64_t inputs = shape[0];
    const int64_t outputs = shape[1];
    const Tensor weight = floats(shape, weights);
    const Tensor steps = floats(shape, positive);
    const Tensor feedback = floats({inputs, inputs}, small);
    Tensor errors = Tensor::output(DType::Float32, shape);
    const Tensor codes = Tensor::output(DType::Int8, shape);
    std::vector<float> misses(inputs * outputs);
    std::vector<float> rounded(inputs * outputs);
    for (int64_t j = 0; j < inputs; ++j) {
      for (int64_t n = 0; n < outputs; ++n) {
        errors.set(j, n, small(n, j));
        float carried = errors.float_at(j, n);
        for (int64_t i = 0; i < j; ++i)
          carried += misses[i * outputs + n] * feedback.float_at(j, i);
        const float code = nearest((weight.float_at(j, n) + carried) / steps.float_at(j, n));
        rounded[j * outputs + n] = code;
        misses[j * outputs + n] = weight.float_at(j, n) - code * steps.float_at(j, n);
      }
    }
    round_int4_compensating({}, weight, steps, feedback, errors, codes);
    EXPECT_TRUE(codes.holds([&](int64_t j, int64_t n) { return rounded[j * outputs + n]; }));
    EXPECT_TRUE(errors.holds([&](int64_t j, int64_t n) { return misses[j * outputs + n]; }));
  }
}

TEST(Int4RoundingArguments, AreChecked) {
  const Tensor weight = floats({64, 3}, weights);
  const Tensor importance = floats({64}, positive);
  const Tensor uneven = Tensor::output(DType::Float32, {5, 3});
  const Tensor scales = Tensor::output(DType::Float32, {2, 3});
  const Tensor errors = Tensor::output(DType::Float32, {64, 3});
  const Tensor codes = Tensor::output(DType::Int8, {64, 3});
  expect_refusal({"`scales`", "divides"},
                 [&] { search_int4_scales({}, weight, importance, uneven, uneven); });
  expect_refusal({"`errors`", "`scales`"},
                 [&] { search_int4_scales({}, weight, importance, scales, scales); });
  expect_refusal({"`feedback`"},
                 [&] { round_int4_compensating({}, weight, weight, weight, errors, codes); });
  TensorView on_gpu = weight;
  on_gpu.device.kind = DeviceKind::Cuda;
  expect_refusal({"`weight`", "CPU"},
                 [&] { search_int4_scales({}, on_gpu, importance, scales, scales); });
}

}  // namespace
}  // namespace narrowbit::test
