// The quantizers whose scales belong to rows, bit for bit against their formulas.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "narrowbit/quantize.hpp"
#include "support/each_isa.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {
namespace {

using std::int64_t;

// Around each vector width and step, and one beyond the longest row that is read only once.
constexpr int64_t kWidths[] = {1, 7, 16, 31, 33, 64, 65, 128, 200, 577, 33001};

int64_t rows_for(int64_t columns) { return columns > 1000 ? 2 : 5; }

// Each row has a range of its own.
double activation(int64_t row, int64_t column) {
  return std::ldexp(noise(row, column, 1), static_cast<int>(row % 7) * 2 - 6);
}

double factor(int64_t row, int64_t column) { return 3 * noise(row, column, 2); }

std::vector<float> symmetric_scales(int64_t rows, int64_t columns, float max, const Values& value) {
  std::vector<float> scales;
  for (int64_t row = 0; row < rows; ++row) {
    float amax = 0;
    for (int64_t column = 0; column < columns; ++column) {
      amax = std::max(amax, std::abs(static_cast<float>(value(row, column))));
    }
    scales.push_back(amax / max == 0 ? 1 : amax / max);
  }
  return scales;
}

void expect_symmetric(const Tensor& codes, const Tensor& scales, const Values& value) {
  const std::vector<float> expected =
      symmetric_scales(codes.rows(), codes.columns(), max_code(codes.dtype()), value);
  EXPECT_TRUE(scales.holds([&](auto, auto row) { return expected[row]; }));
  EXPECT_TRUE(codes.holds([&](auto row, auto column) {
    return static_cast<float>(value(row, column)) / expected[row];
  }));
}

using QuantizeRows = EachIsa;
INSTANTIATE_TEST_SUITE_P(, QuantizeRows, all_isas(), isa_name);

TEST_P(QuantizeRows, MatchesTheFormulaForEveryDtypeAndWidth) {
  for (const DType input_dtype : kFloatTypes) {
    for (const int64_t n : kWidths) {
      const Shape shape = {rows_for(n), n};
      const Tensor input = Tensor::input(input_dtype, shape, activation, Layout::Padded);
      const Tensor smoothing = Tensor::input(DType::Float32, {n}, factor, Layout::Padded);
      SCOPED_TRACE(describe(input));
      for (const DType code_dtype : kCodeTypes) {
        const Tensor codes = Tensor::output(code_dtype, shape, Layout::Padded);
        const Tensor scales = Tensor::output(DType::Float32, {shape[0]});
        quantize_rows({}, input, codes, scales);
        expect_symmetric(codes, scales, [&](auto r, auto c) { return input.at(r, c); });
        quantize_rows({}, input, codes, scales, {.smoothing = smoothing});
        expect_symmetric(codes, scales,
                         [&](auto r, auto c) { return input.at(r, c) * smoothing.at(0, c); });
      }
    }
  }
}

TEST_P(QuantizeRows, HonoursEveryLayoutOnSeveralThreads) {
  for (const Shape& shape : {Shape{150, 301}, Shape{2, 33001}}) {
    for (int i = 0; i < 4; ++i) {
      const Tensor input = Tensor::input(DType::BFloat16, shape, activation, kLayouts[i]);
      const Tensor smoothing = Tensor::input(DType::Float32, shape, factor, kLayouts[(i + 1) % 4]);
      const Tensor codes = Tensor::output(DType::Int8, shape, kLayouts[3 - i]);
      const Tensor scales = Tensor::output(DType::Float32, {shape[0]});
      quantize_rows({}, input, codes, scales, {.smoothing = smoothing});
      expect_symmetric(codes, scales,
                       [&](auto r, auto c) { return input.at(r, c) * smoothing.at(r, c); });
    }
  }
}

TEST_P(QuantizeRows, ZeroAndEmptyRowsGetAScaleOfOne) {
  for (const int64_t n : {0, 40}) {
    const Tensor codes = Tensor::output(DType::Float8E4M3, {3, n});
    const Tensor scales = Tensor::output(DType::Float32, {3});
    const Values zero = [](auto, auto) { return 0; };
    quantize_rows({}, Tensor::input(DType::Float16, {3, n}, zero), codes, scales);
    EXPECT_TRUE(codes.holds(zero));
    EXPECT_TRUE(scales.holds([](auto, auto) { return 1; }));
  }
}

TEST_P(QuantizeRows, NanAndInfinityShowInTheirOwnScaleFromAnyColumn) {
  constexpr int64_t kColumns = 75;
  for (const double special : {std::nan(""), -std::numeric_limits<double>::infinity()}) {
    // Row 2c has the special value in column c, and odd rows have none.
    const Tensor input = Tensor::input(DType::Float16, {2 * kColumns, kColumns},
                                       [&](auto r, auto c) { return r == 2 * c ? special : 254; });
    const Tensor codes = Tensor::output(DType::Int8, {2 * kColumns, kColumns});
    const Tensor scales = Tensor::output(DType::Float32, {2 * kColumns});
    quantize_rows({}, input, codes, scales);
    EXPECT_TRUE(scales.holds([&](auto, auto row) { return row % 2 == 0 ? std::abs(special) : 2; }));
  }
}

TEST_P(QuantizeRows, SkipsRowsWithoutAnExpertOrBeyondTheLimit) {
  const Tensor input = Tensor::input(DType::BFloat16, {8, 70}, activation);
  const Tensor table = Tensor::input(DType::Float32, {3, 70}, factor);
  const Tensor ids = Tensor::vector(DType::Int32, {0, -1, 1, 2, 4, 3, 0, 0});
  const Tensor map = Tensor::vector(DType::Int32, {2, 3, -1, 0});
  const Tensor limit = Tensor::vector(DType::Int32, {3});
  const int64_t experts[] = {2, -1, -1, -1, -1, 0, -1, -1};
  const Tensor codes = Tensor::output(DType::Int8, {8, 70});
  const Tensor scales = Tensor::output(DType::Float32, {8});
  quantize_rows({}, input, codes, scales,
                {.smoothing = table,
                 .expert_ids = ids,
                 .expert_map = map,
                 .row_limit = limit,
                 .row_limit_factor = 2});

  const Values value = [&](auto r, auto c) {
    return experts[r] < 0 ? 0 : input.float_at(r, c) * table.float_at(experts[r], c);
  };
  const std::vector<float> expected = symmetric_scales(8, 70, 127, value);
  EXPECT_TRUE(
      scales.holds([&](auto, auto r) { return experts[r] < 0 ? scales.poison() : expected[r]; }));
  EXPECT_TRUE(codes.holds([&](auto r, auto c) {
    return experts[r] < 0 ? codes.poison() : static_cast<float>(value(r, c)) / expected[r];
  }));
}

TEST_P(QuantizeRows, TopkWritesBothSlotOrders) {
  constexpr int64_t kTokens = 6, kTopk = 3, kColumns = 90;
  const Tensor input = Tensor::input(DType::Float16, {kTokens, kColumns}, activation);
  const Tensor table = Tensor::input(DType::Float32, {5, kColumns}, factor, Layout::Padded);
  const Tensor ids =
      Tensor::input(DType::Int32, {kTokens, kTopk}, [](auto r, auto c) { return (r + 2 * c) % 5; });
  for (const SlotOrder order : {SlotOrder::TokenMajor, SlotOrder::SlotMajor}) {
    const Tensor codes = Tensor::output(DType::Float8E4M3, {kTokens * kTopk, kColumns});
    const Tensor scales = Tensor::output(DType::Float32, {kTokens * kTopk});
    quantize_topk({}, input, table, ids, codes, scales, order);
    expect_symmetric(codes, scales, [&](int64_t row, int64_t column) {
      const int64_t token = order == SlotOrder::TokenMajor ? row / kTopk : row % kTokens;
      const int64_t slot = order == SlotOrder::TokenMajor ? row % kTopk : row / kTokens;
      return input.at(token, column) * table.at(std::lround(ids.at(token, slot)), column);
    });
  }
}

TEST_P(QuantizeRows, GivenScalesDivideAndSaturate) {
  const Tensor input = Tensor::input(DType::Float32, {7, 131}, activation);
  const Tensor scales = Tensor::input(
      DType::Float32, {7, 1}, [](auto r, auto) { return 0.003 * static_cast<double>(r + 1); });
  for (const DType dtype : kCodeTypes) {
    const Tensor codes = Tensor::output(dtype, {7, 131});
    quantize_rows_with_scales({}, input, scales, codes);
    EXPECT_TRUE(
        codes.holds([&](auto r, auto c) { return input.float_at(r, c) / scales.float_at(r, 0); }));
  }
}

TEST_P(QuantizeRows, StaticFp8AndZeroPointsMultiplyByTheReciprocal) {
  constexpr float kScale = 0.07F;
  const Tensor input = Tensor::input(DType::BFloat16, {7, 131}, activation);
  const Tensor scale = Tensor::vector(DType::Float32, {kScale});
  const auto product = [&](auto r, auto c) { return input.float_at(r, c) * (1 / kScale); };

  const Tensor fp8 = Tensor::output(DType::Float8E4M3, {7, 131});
  quantize_static({}, input, scale, {}, fp8);
  EXPECT_TRUE(fp8.holds(product));

  const Tensor int8 = Tensor::output(DType::Int8, {7, 131});
  quantize_static({}, input, scale, {}, int8);
  EXPECT_TRUE(int8.holds([&](auto r, auto c) { return input.float_at(r, c) / kScale; }));
  quantize_static({}, input, scale, Tensor::vector(DType::Int32, {-37}), int8);
  EXPECT_TRUE(int8.holds([&](auto r, auto c) { return std::rint(product(r, c)) - 37; }));
}

TEST_P(QuantizeRows, AsymmetricSpansEachRowsRange) {
  for (const int64_t n : kWidths) {
    if (n == 1) continue;  // a constant row has a rule of its own
    // Rows that lie wholly on one side of 0 would show padding that leaked into the range.
    const Tensor input = Tensor::input(DType::Float32, {3, n}, [](auto r, auto c) {
      return noise(r, c, 3) + 5 * static_cast<double>(r - 1);
    });
    const Tensor codes = Tensor::output(DType::Int8, {3, n});
    const Tensor scales = Tensor::output(DType::Float32, {3});
    const Tensor zero_points = Tensor::output(DType::Int32, {3});
    quantize_rows_asymmetric({}, input, codes, scales, zero_points);

    float scale[3];
    float zero[3];
    for (int64_t r = 0; r < 3; ++r) {
      std::vector<float> row(n);
      for (int64_t c = 0; c < n; ++c) row[c] = input.float_at(r, c);
      const auto [low, high] = std::ranges::minmax(row);
      scale[r] = (high - low) / 255;
      zero[r] = std::rint(-128 - low / scale[r]);
    }
    EXPECT_TRUE(scales.holds([&](auto, auto r) { return scale[r]; }));
    EXPECT_TRUE(zero_points.holds([&](auto, auto r) { return zero[r]; }));
    EXPECT_TRUE(codes.holds([&](auto r, auto c) {
      return std::rint(input.float_at(r, c) * (1 / scale[r])) + zero[r];
    }));
  }
}

TEST_P(QuantizeRows, AsymmetricWidensAConstantRowToZero) {
  const double constants[] = {510, -255, 0};
  const Tensor input =
      Tensor::input(DType::Float16, {3, 50}, [&](auto r, auto) { return constants[r]; });
  const Tensor codes = Tensor::output(DType::Int8, {3, 50});
  const Tensor scales = Tensor::output(DType::Float32, {3});
  const Tensor zero_points = Tensor::output(DType::Int32, {3});
  quantize_rows_asymmetric({}, input, codes, scales, zero_points);
  EXPECT_TRUE(scales.holds([](auto, auto r) { return r == 0 ? 2 : 1; }));
  EXPECT_TRUE(codes.holds(
      [&](auto r, auto) { return constants[r] / scales.at(0, r) + zero_points.at(0, r); }));
}

TEST_P(QuantizeRows, GroupsHaveScalesOfTheirOwn) {
  constexpr int64_t kRows = 9, kColumns = 300;
  const Tensor input =
      Tensor::input(DType::BFloat16, {kRows, kColumns}, activation, Layout::Padded);
  const int64_t size = 128;
  const int64_t groups = (kColumns + size - 1) / size;
  const std::vector<float> expected =
      symmetric_scales(kRows * groups, size, 448, [&](int64_t group, int64_t offset) {
        const int64_t column = group % groups * size + offset;
        return column < kColumns ? input.at(group / groups, column) : 0;
      });
  const Tensor codes = Tensor::output(DType::Float8E4M3, {kRows, kColumns});
  const Tensor scales = Tensor::output(DType::Float32, {kRows, groups}, Layout::Transposed);
  quantize_groups({}, input, codes, scales);
  EXPECT_TRUE(scales.holds([&](auto r, auto g) { return expected[r * groups + g]; }));
  EXPECT_TRUE(codes.holds(
      [&](auto r, auto c) { return input.float_at(r, c) / expected[r * groups + c / size]; }));
}

}  // namespace
}  // namespace narrowbit::test
