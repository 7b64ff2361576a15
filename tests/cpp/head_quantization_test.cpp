#include "narrowbit/head_quantization.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "support/each_isa.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {
namespace {

using std::int64_t;

// Sixty-fourths, whose sums are exact in any order. Each channel has its own mean.
double exact_noise(int64_t row, int64_t column) {
  return std::round(noise(row, column, 1) * 64) / 64 + static_cast<double>(column % 3);
}

void for_each_input(const std::function<void(Tensor&, const Shape&, Layout)>& check) {
  int turn = 0;
  for (const Shape& shape : std::vector<Shape>{
           {1, 1, 1, 1}, {2, 2, 77, 64}, {1, 2, 130, 37}, {1, 1, 33, 256}, {1, 2, 1100, 8}}) {
    ++turn;
    for (const Layout layout : kLayouts) {
      Tensor input = Tensor::input(++turn % 2 == 0 ? DType::Float16 : DType::BFloat16, shape,
                                   exact_noise, layout);
      SCOPED_TRACE(describe(input));
      check(input, shape, layout);
    }
  }
}

// [head][channel]
std::vector<std::vector<float>> true_means(const Tensor& input) {
  const int64_t tokens = input.view().shape[2];
  std::vector means(input.rows() / tokens, std::vector<float>(input.columns()));
  for (int64_t head = 0; head < std::ssize(means); ++head) {
    for (int64_t c = 0; c < input.columns(); ++c) {
      double sum = 0;
      for (int64_t t = 0; t < tokens; ++t) sum += input.at(head * tokens + t, c);
      means[head][c] = static_cast<float>(sum / static_cast<double>(tokens));
    }
  }
  return means;
}

using HeadQuantization = EachIsa;
INSTANTIATE_TEST_SUITE_P(, HeadQuantization, all_isas(), isa_name);

TEST_P(HeadQuantization, TokenGroupsFollowTheFormula) {
  int turn = 0;
  for_each_input([&](const Tensor& input, const Shape& shape, Layout layout) {
    const int64_t tokens = shape[2];
    const int64_t group = 16 << (++turn % 5 % 4);
    const int64_t groups = (tokens + 127) / 128 * 128 / group;
    const bool has_mean = turn % 3 != 0;
    const Tensor mean = Tensor::input(
        input.dtype(), {shape[0], shape[1], shape[3]},
        [](int64_t r, int64_t c) { return noise(r, c, 2); }, layout);
    TokenGroupOptions options{.group_size = group, .factor = has_mean ? 1 : -0.18F, .pad_to = 128};
    if (has_mean) options.mean = mean;
    const Tensor codes = Tensor::output(DType::Int8, shape, layout);
    const Tensor scales = Tensor::output(DType::Float32, {shape[0], shape[1], groups});
    quantize_token_groups({}, input, codes, scales, options);

    const auto value = [&](int64_t r, int64_t c) {
      return (input.float_at(r, c) - (has_mean ? mean.float_at(r / tokens, c) : 0)) *
             options.factor;
    };
    std::vector<float> amax(shape[0] * shape[1] * groups, 1e-7F);
    const auto amax_of = [&](int64_t r) -> float& {
      return amax[r / tokens * groups + r % tokens / group];
    };
    for (int64_t r = 0; r < input.rows(); ++r) {
      for (int64_t c = 0; c < shape[3]; ++c)
        amax_of(r) = std::max(amax_of(r), std::abs(value(r, c)));
    }
    EXPECT_TRUE(
        scales.holds([&](int64_t head, int64_t g) { return amax[head * groups + g] / 127; }));
    EXPECT_TRUE(
        codes.holds([&](int64_t r, int64_t c) { return value(r, c) * (127 / amax_of(r)); }));
  });
}

TEST_P(HeadQuantization, MeanSubtractionRoundsToTheInputsTypeFirst) {
  for_each_input([](const Tensor& input, const Shape& shape, Layout layout) {
    const Tensor smoothed = Tensor::output(DType::Float16, shape, layout);
    const Tensor mean = Tensor::output(input.dtype(), {shape[0], shape[1], shape[3]});
    subtract_mean({}, input, smoothed, mean);
    const auto means = true_means(input);
    EXPECT_TRUE(mean.holds([&](int64_t head, int64_t c) { return means[head][c]; }));
    EXPECT_TRUE(smoothed.holds([&](int64_t r, int64_t c) {
      return rounded(input.float_at(r, c) - mean.float_at(r / shape[2], c), input.dtype());
    }));
  });
}

TEST_P(HeadQuantization, ChannelsAreShuffledAndPaddedWithZeros) {
  constexpr int kTokenAt[] = {0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};
  int turn = 0;
  for_each_input([&](Tensor& input, const Shape& shape, Layout layout) {
    const int64_t tokens = shape[2];
    const int64_t channels = shape[3];
    for (int64_t t = 0; t < tokens; ++t) input.set(t, 0, -1.5);
    const Tensor codes =
        Tensor::output(DType::Float8E4M3, {shape[0], shape[1], channels, (tokens + 63) / 64 * 64},
                       layout == Layout::Dense ? layout : Layout::Padded);
    const Tensor scales = Tensor::output(DType::Float32, {shape[0], shape[1], channels});
    const Tensor means_out = Tensor::output(DType::Float32, {shape[0], shape[1], channels});
    ChannelOptions options{.max_code = ++turn % 5 == 0 ? 2.25F : 448};
    if (turn % 3 != 0) options.means = means_out;
    quantize_channels({}, input, codes, scales, options);

    const auto means = true_means(input);
    const auto value = [&](int64_t head, int64_t t, int64_t c) {
      return input.float_at(head * tokens + t, c) - (options.means ? means[head][c] : 0);
    };
    std::vector<float> amax(codes.rows());
    for (int64_t r = 0; r < codes.rows(); ++r) {
      for (int64_t t = 0; t < tokens; ++t)
        amax[r] = std::max(amax[r], std::abs(value(r / channels, t, r % channels)));
    }
    EXPECT_TRUE(options.means
                    ? bool{means_out.holds([&](int64_t head, int64_t c) { return means[head][c]; })}
                    : means_out.is_untouched());
    EXPECT_TRUE(scales.holds(
        [&](int64_t head, int64_t c) { return amax[head * channels + c] / options.max_code; }));
    EXPECT_TRUE(codes.holds([&](int64_t r, int64_t position) {
      const int64_t t = position / 16 * 16 + kTokenAt[position % 16];
      return t >= tokens || amax[r] == 0
                 ? 0
                 : value(r / channels, t, r % channels) * (options.max_code / amax[r]);
    }));
  });
}

TEST_P(HeadQuantization, OnlyTheScaleOfAValueThatIsNotFiniteIsSo) {
  for (const double bad : {std::nan(""), HUGE_VAL, -HUGE_VAL}) {
    Tensor input = Tensor::input(DType::Float16, {1, 2, 1100, 5}, exact_noise);
    input.set(70, 3, bad);
    const Tensor group_scales = Tensor::output(DType::Float32, {1, 2, 18});
    const Tensor channel_scales = Tensor::output(DType::Float32, {1, 2, 5});
    quantize_token_groups({}, input, Tensor::output(DType::Int8, {1, 2, 1100, 5}), group_scales);
    quantize_channels({}, input, Tensor::output(DType::Float8E4M3, {1, 2, 5, 1152}),
                      channel_scales);
    for (int i = 0; i < 36; ++i)
      EXPECT_EQ(std::isfinite(group_scales.at(i / 18, i % 18)), i != 1) << i;
    for (int i = 0; i < 10; ++i)
      EXPECT_EQ(std::isfinite(channel_scales.at(i / 5, i % 5)), i != 3) << i;
  }
}

TEST_P(HeadQuantization, TheMeanOfHugeValuesDoesNotOverflow) {
  const Tensor input =
      Tensor::input(DType::BFloat16, {1, 1, 300, 3}, [](auto, auto) { return 0x1.8p127; });
  const Tensor smoothed = Tensor::output(DType::Float16, {1, 1, 300, 3});
  const Tensor mean = Tensor::output(DType::BFloat16, {1, 1, 3});
  subtract_mean({}, input, smoothed, mean);
  EXPECT_TRUE(mean.holds([](auto, auto) { return 0x1.8p127; }));
  EXPECT_TRUE(smoothed.holds([](auto, auto) { return 0; }));
}

}  // namespace
}  // namespace narrowbit::test
