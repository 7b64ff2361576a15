// int8 products must equal the epilogue's formula bit for bit; float ones, a product in fp64.
#include "narrowbit/matmul.hpp"

#include <cmath>
#include <cstddef>
#include <vector>

#include "narrowbit/quantize.hpp"
#include "narrowbit/statistics.hpp"
#include "support/each_isa.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {
namespace {

using std::int64_t;

struct Size {
  int64_t m, n, k;
};

// Each count of leftover rows in both methods; columns around tiles and beyond one block; depths
// around words, chunks and passes; and several blocks of rows.
constexpr Size kSizes[] = {
    {1, 1, 1},     {1, 67, 64},   {2, 5, 129},  {3, 200, 70},  {4, 13, 255},   {5, 24, 2520},
    {7, 401, 200}, {14, 9, 3},    {2, 7, 0},    {40, 7, 0},    {16, 6, 17},    {23, 49, 130},
    {32, 12, 64},  {33, 5, 1702}, {45, 1, 770}, {50, 397, 67}, {291, 26, 390}, {1, 4300, 70},
};

// Beyond the range of int8, so that -128 and 127 are common.
Tensor random_codes(DType dtype, int64_t rows, int64_t k, Layout layout, std::uint64_t seed) {
  return Tensor::input(
      dtype, {rows, k}, [=](auto r, auto c) { return 150 * noise(r, c, seed) + 9; }, layout);
}

Tensor random_scales(const Shape& shape, Layout layout = Layout::Dense) {
  return Tensor::input(
      DType::Float32, shape, [&](auto r, auto c) { return (2 + noise(r, c, shape[0])) / 1024; },
      layout);
}

Tensor random_floats(DType dtype, const Shape& shape, Layout layout = Layout::Dense) {
  return Tensor::input(
      dtype, shape, [](auto r, auto c) { return noise(r, c, 7) + 0.25; }, layout);
}

// The values of a matrix, row-major. `scales` is 2-D, at any granularity, or null.
std::vector<double> values_of(const Tensor& matrix, const Tensor* scales = nullptr) {
  std::vector<double> values;
  for (int64_t r = 0; r < matrix.rows(); ++r) {
    for (int64_t c = 0; c < matrix.columns(); ++c) {
      values.push_back(matrix.at(r, c));
      if (scales == nullptr) continue;
      const int64_t row = scales->rows() == matrix.rows() ? r : r / 128 % scales->rows();
      values.back() *= scales->at(row, c / 128 % scales->columns());
    }
  }
  return values;
}

struct Product {
  std::vector<double> a;
  std::vector<double> weight;
  int64_t k;

  [[nodiscard]] double at(int64_t row, int64_t column, bool magnitudes = false) const {
    double sum = 0;
    for (int64_t i = 0; i < k; ++i) {
      const double term = a[row * k + i] * weight[column * k + i];
      sum += magnitudes ? std::abs(term) : term;
    }
    return sum;
  }
};

testing::AssertionResult is_close(const Tensor& out, const Product& product, const Tensor& bias) {
  const auto exact = [&](int64_t r, int64_t c) { return product.at(r, c) + bias.at(0, c); };
  // Rounding errors of a sum grow like a random walk; the output then rounds once.
  const double summing = (4 + std::sqrt(static_cast<double>(product.k))) * 0x1p-23;
  const double storing = out.dtype() == DType::Float32   ? 0x1p-24
                         : out.dtype() == DType::Float16 ? 0x1p-11
                                                         : 0x1p-8;
  return out.is_near(exact, [&](int64_t r, int64_t c) {
    return summing * product.at(r, c, true) + storing * std::abs(exact(r, c)) + 0x1p-24;
  });
}

void run_linear(const Tensor& input, const LinearLayer& layer, const Tensor& out) {
  std::vector<std::byte> workspace(linear_workspace_bytes(input, layer) + 1);
  linear({.workspace = workspace.data() + 1, .workspace_bytes = workspace.size() - 1}, input, layer,
         out);
}

// Walks through dtypes and layouts, so that each size meets several combinations of them.
struct Variant {
  int turn;

  [[nodiscard]] DType out_dtype() const { return kFloatTypes[turn % 3]; }
  [[nodiscard]] DType other_dtype() const { return kFloatTypes[turn / 3 % 3]; }
  [[nodiscard]] Layout a_layout() const { return kLayouts[turn / 3 % 4]; }
  [[nodiscard]] Layout weight_layout() const { return kLayouts[turn % 4]; }
  [[nodiscard]] Layout out_layout() const { return kLayouts[turn / 5 % 4]; }
};

void for_each_case(const std::function<void(Size, Variant)>& check) {
  int turn = 0;
  for (const Size size : kSizes) {
    for (int i = 0; i < 4; ++i, ++turn) {
      SCOPED_TRACE(testing::Message() << "m " << size.m << ", n " << size.n << ", k " << size.k
                                      << ", variant " << turn);
      check(size, {turn});
    }
  }
}

using Matmul = EachIsa;
INSTANTIATE_TEST_SUITE_P(, Matmul, all_isas(), isa_name);

TEST_P(Matmul, Int8IsExactWithAndWithoutZeroPoints) {
  for_each_case([](Size size, Variant variant) {
    const auto [m, n, k] = size;
    const Tensor a = random_codes(DType::Int8, m, k, variant.a_layout(), 1);
    const Tensor weight = random_codes(DType::Int8, n, k, variant.weight_layout(), 2);
    const Tensor a_scales = random_scales({variant.turn % 5 == 0 ? 1 : m, 1});
    const Tensor weight_scales = random_scales({variant.turn % 7 == 0 ? 1 : n, 1}, Layout::Padded);
    const Tensor bias = random_floats(variant.other_dtype(), {n}, variant.out_layout());
    const Tensor out = Tensor::output(variant.out_dtype(), {m, n}, variant.out_layout());
    const Product product{values_of(a), values_of(weight), k};
    const auto scaled = [&](int64_t r, int64_t c, double sum, float offset) {
      return std::fma(a_scales.float_at(r % a_scales.rows(), 0),
                      weight_scales.float_at(c % weight_scales.rows(), 0) * static_cast<float>(sum),
                      offset);
    };

    scaled_matmul({}, {a, a_scales}, {weight, weight_scales}, bias, out);
    EXPECT_TRUE(out.holds(
        [&](auto r, auto c) { return scaled(r, c, product.at(r, c), bias.float_at(0, c)); }));

    // Large enough that the correction overflows 32 bits.
    const Tensor zero_points = Tensor::input(
        DType::Int32, {m}, [](auto, auto r) { return noise(0, r, 3) * (r % 2 == 0 ? 128 : 4e6); });
    const Tensor sums = Tensor::output(DType::Int32, {n});
    row_sums({}, weight, sums);
    scaled_matmul({}, {a, a_scales, zero_points}, {weight, weight_scales, {}, sums}, {}, out);
    EXPECT_TRUE(out.holds([&](auto r, auto c) {
      return scaled(r, c, product.at(r, c) - zero_points.at(0, r) * sums.at(0, c), 0);
    }));
  });
}

TEST_P(Matmul, Int8DoesNotWrapOrSaturateAtTheGreatestDepth) {
  const Values extremes = [](auto row, auto) { return row % 2 == 0 ? -128 : 127; };
  const Tensor one = Tensor::vector(DType::Float32, {1});
  const Tensor weight = Tensor::input(DType::Int8, {2, kMaxInt8Depth}, extremes);
  // The larger row count also needs more than one slab of packed activations.
  for (const int64_t m : {2, 130}) {
    std::vector<std::int8_t> codes(m * kMaxInt8Depth);
    for (int64_t r = 0; r < m; ++r) {
      std::fill_n(&codes[r * kMaxInt8Depth], kMaxInt8Depth, r % 3 == 0 ? -128 : 127);
    }
    const TensorView a = TensorView::contiguous(codes.data(), DType::Int8, {m, kMaxInt8Depth});
    const Tensor out = Tensor::output(DType::Float32, {m, 2});
    scaled_matmul({}, {a, one}, {weight, one}, {}, out);
    EXPECT_TRUE(out.holds(
        [&](auto r, auto c) { return codes[r * kMaxInt8Depth] * extremes(c, 0) * kMaxInt8Depth; }));
  }
}

TEST_P(Matmul, Fp8MatchesAtEveryGranularity) {
  for_each_case([](Size size, Variant variant) {
    const auto [m, n, k] = size;
    const int64_t runs = std::max<int64_t>((k + 127) / 128, 1);
    const Shape a_grids[] = {{m, 1}, {m, runs}, {1, 1}, {m, runs}, {m, 1}};
    const Shape weight_grids[] = {{n, 1}, {(n + 127) / 128, runs}, {n, runs}, {n, 1}, {1, 1}};
    const int grid = k == 0 ? 0 : variant.turn % 5;
    const Tensor a = random_codes(DType::Float8E4M3, m, k, variant.a_layout(), 1);
    const Tensor weight = random_codes(DType::Float8E4M3, n, k, variant.weight_layout(), 2);
    const Tensor a_scales = random_scales(a_grids[grid], variant.weight_layout());
    const Tensor weight_scales = random_scales(weight_grids[grid], variant.a_layout());
    const Tensor bias = random_floats(variant.other_dtype(), {n});
    const Tensor out = Tensor::output(variant.out_dtype(), {m, n}, variant.out_layout());
    scaled_matmul({}, {a, a_scales}, {weight, weight_scales}, bias, out);
    EXPECT_TRUE(
        is_close(out, {values_of(a, &a_scales), values_of(weight, &weight_scales), k}, bias));
  });
}

TEST_P(Matmul, WeightOnlyMatchesWithChannelAndBlockScales) {
  for (const DType dtype : {DType::Int8, DType::Float8E4M3}) {
    for_each_case([=](Size size, Variant variant) {
      const auto [m, n, k] = size;
      const bool has_blocks = k > 0 && variant.turn / 4 % 2 == variant.turn % 2;
      const Tensor input = random_floats(variant.other_dtype(), {m, k}, variant.a_layout());
      const Tensor weight = random_codes(dtype, n, k, variant.weight_layout(), 2);
      const Tensor scales =
          random_scales(has_blocks ? Shape{(n + 127) / 128, (k + 127) / 128} : Shape{n, 1});
      const Tensor bias = random_floats(variant.out_dtype(), {n});
      const Tensor out = Tensor::output(variant.out_dtype(), {m, n}, variant.out_layout());
      run_linear(input, {{weight, scales}, ActivationScheme::Float, {}, bias}, out);
      EXPECT_TRUE(is_close(out, {values_of(input), values_of(weight, &scales), k}, bias));
    });
  }
}

// Row r of the weight holds code r once, and every activation is 1.
TEST_P(Matmul, EveryFp8WeightCodeDecodesExactly) {
  constexpr int64_t kDepth = 83;
  Tensor weight = Tensor::input(DType::Float8E4M3, {256, kDepth}, [](auto, auto) { return 0; });
  for (std::uint32_t code = 0; code < 256; ++code) weight.set_bits(code, code % kDepth, code);
  const Tensor one = Tensor::vector(DType::Float32, {1});
  for (const int64_t m : {1, 4, 40}) {
    const Tensor out = Tensor::output(DType::Float32, {m, 256});
    run_linear(Tensor::input(DType::Float32, {m, kDepth}, [](auto, auto) { return 1; }),
               {{weight, one}, ActivationScheme::Float}, out);
    EXPECT_TRUE(out.holds([](auto, auto code) { return decode(code, DType::Float8E4M3) + 0.0; }));
  }
}

TEST_P(Matmul, NanInputSpoilsOnlyItsOwnRow) {
  const Tensor scales = random_scales({30, 1});
  const Tensor input_scale = Tensor::vector(DType::Float32, {0.01});
  for (const DType dtype : {DType::Int8, DType::Float8E4M3}) {
    const Tensor weight = random_codes(dtype, 30, 100, Layout::Dense, 2);
    for (const ActivationScheme mode :
         {ActivationScheme::Float, ActivationScheme::PerToken, ActivationScheme::Static}) {
      for (const int64_t m : {3, 37}) {
        LinearLayer layer{{weight, scales}, mode};
        if (mode == ActivationScheme::Static) layer.input_scale = input_scale;
        Tensor input = random_floats(DType::BFloat16, {m, 100});
        const Tensor clean = Tensor::output(DType::Float32, {m, 30});
        run_linear(input, layer, clean);
        input.set(1, 99, std::nan(""));
        const Tensor out = Tensor::output(DType::Float32, {m, 30});
        run_linear(input, layer, out);
        EXPECT_TRUE(
            out.holds([&](auto r, auto c) { return r == 1 ? std::nan("") : clean.at(r, c); }));
      }
    }
  }
}

TEST_P(Matmul, LinearEqualsQuantizingAndThenMultiplying) {
  constexpr int64_t kN = 150, kK = 300;
  for (const int64_t m : {2, 35}) {
    for (const DType dtype : {DType::Int8, DType::Float8E4M3}) {
      const bool has_groups = dtype != DType::Int8;
      const Tensor input = random_floats(DType::Float16, {m, kK});
      const Tensor weight = random_codes(dtype, kN, kK, Layout::Dense, 2);
      const Tensor weight_scales = random_scales(has_groups ? Shape{2, 3} : Shape{kN, 1});
      const Tensor codes = Tensor::output(dtype, {m, kK});
      const Tensor scales = Tensor::output(DType::Float32, {m, has_groups ? 3 : 1});
      if (has_groups) {
        quantize_groups({}, input, codes, scales);
      } else {
        quantize_rows({}, input, codes, scales);
      }
      const Tensor expected = Tensor::output(DType::Float32, {m, kN});
      scaled_matmul({}, {codes, scales}, {weight, weight_scales}, {}, expected);

      const Tensor out = Tensor::output(DType::Float32, {m, kN});
      const ActivationScheme mode =
          has_groups ? ActivationScheme::PerGroup : ActivationScheme::PerToken;
      run_linear(input, {{weight, weight_scales}, mode}, out);
      EXPECT_TRUE(out.holds([&](auto r, auto c) { return expected.at(r, c); }));
    }
  }
}

TEST_P(Matmul, KernelNameGivesInstructionSetFormatAndMethod) {
  const auto name = [](int64_t m, DType dtype, Layout layout, ActivationScheme mode) {
    return linear_kernel(random_floats(DType::Float32, {m, 8}),
                         {{random_codes(dtype, 4, 8, layout, 2), random_scales({4, 1})}, mode},
                         Tensor::output(DType::Float32, {m, 4}));
  };
  const std::string isa = to_string(GetParam());
  EXPECT_EQ(name(1, DType::Int8, Layout::Dense, ActivationScheme::PerToken),
            isa + " int8 streamed");
  EXPECT_EQ(name(1, DType::Int8, Layout::Transposed, ActivationScheme::PerToken),
            isa + " int8 tiled");
  EXPECT_EQ(name(64, DType::Float8E4M3, Layout::Dense, ActivationScheme::Float),
            isa + " fp8 weight-only tiled");
}

}  // namespace
}  // namespace narrowbit::test
