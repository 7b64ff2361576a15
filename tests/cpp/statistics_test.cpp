#include "narrowbit/statistics.hpp"

#include <algorithm>
#include <cmath>

#include "support/each_isa.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {
namespace {

using std::int64_t;

const std::vector<Shape>& shapes() {
  static const std::vector<Shape> all = {{1, 1}, {3, 37}, {140, 530}, {2, 9001}};
  return all;
}

double first_noise(int64_t row, int64_t column) { return noise(row, column, 1); }
double second_noise(int64_t row, int64_t column) { return noise(row, column, 2); }

std::vector<double> log_softmax(const Tensor& logits, int64_t row, int64_t columns) {
  double total = 0;
  for (int64_t c = 0; c < columns; ++c) total += std::exp(logits.at(row, c));
  std::vector<double> result(columns);
  for (int64_t c = 0; c < columns; ++c) result[c] = logits.at(row, c) - std::log(total);
  return result;
}

using Statistics = EachIsa;
INSTANTIATE_TEST_SUITE_P(, Statistics, all_isas(), isa_name);

TEST_P(Statistics, ColumnAmaxOnlyRisesAndKeepsNan) {
  int turn = 0;
  for (const Shape& shape : shapes()) {
    for (const Layout layout : kLayouts) {
      Tensor input = Tensor::input(kFloatTypes[++turn % 3], shape, first_noise, layout);
      const int64_t nan_column = shape[1] / 2;
      input.set(0, nan_column, std::nan(""));
      const auto before = [](int64_t column) { return column % 5 == 0 ? 2.0 : 0.0; };
      Tensor amax = Tensor::output(DType::Float32, {shape[1]});
      for (int64_t c = 0; c < shape[1]; ++c) amax.set(0, c, before(c));

      accumulate_column_amax({}, input, amax);
      EXPECT_TRUE(amax.holds([&](auto, int64_t c) {
        double largest = before(c);
        for (int64_t r = 0; r < shape[0]; ++r)
          largest = std::max(largest, std::abs(input.at(r, c)));
        return c == nan_column ? std::nan("") : largest;
      }));
    }
  }
}

TEST_P(Statistics, SquaredErrorAddsToBothSums) {
  int turn = 0;
  for (const Shape& shape : shapes()) {
    for (const Layout layout : kLayouts) {
      ++turn;
      const Tensor candidate = Tensor::input(kFloatTypes[turn % 3], shape, first_noise, layout);
      const Tensor reference =
          Tensor::input(kFloatTypes[turn / 3 % 3], shape, second_noise, kLayouts[turn / 2 % 4]);
      double sums[] = {1, 2};
      double expected[] = {1, 2};
      for (int64_t r = 0; r < shape[0]; ++r) {
        for (int64_t c = 0; c < shape[1]; ++c) {
          expected[0] += std::pow(candidate.at(r, c) - reference.at(r, c), 2);
          expected[1] += std::pow(reference.at(r, c), 2);
        }
      }
      accumulate_squared_error({}, candidate, reference,
                               TensorView::contiguous(sums, DType::Float64, {2}));
      const double rounding = static_cast<double>(shape[0] * shape[1] + 2) * 0x1p-52;
      EXPECT_NEAR(sums[0], expected[0], expected[0] * rounding);
      EXPECT_NEAR(sums[1], expected[1], expected[1] * rounding);
    }
  }
}

TEST_P(Statistics, CompareLogitsMatchesTheDefinitions) {
  int turn = 0;
  for (const Shape& shape : shapes()) {
    for (const Layout layout : kLayouts) {
      ++turn;
      const Tensor reference = Tensor::input(kFloatTypes[turn % 3], shape, first_noise, layout);
      const Tensor candidate =
          Tensor::input(kFloatTypes[turn / 3 % 3], shape, second_noise, kLayouts[turn / 2 % 4]);
      const int64_t rows = shape[0];
      std::vector<int64_t> targets(rows, shape[1] / 2);
      std::vector<double> figures(rows * 3);
      std::vector<int64_t> choices(rows * 2);
      compare_logits({}, reference, candidate,
                     TensorView::contiguous(targets.data(), DType::Int64, {rows}),
                     TensorView::contiguous(figures.data(), DType::Float64, {rows, 3}),
                     TensorView::contiguous(choices.data(), DType::Int64, {rows, 2}));
      for (int64_t r = 0; r < rows; ++r) {
        const std::vector<double> p = log_softmax(reference, r, shape[1]);
        const std::vector<double> q = log_softmax(candidate, r, shape[1]);
        double divergence = 0;
        for (int64_t c = 0; c < shape[1]; ++c) divergence += std::exp(p[c]) * (p[c] - q[c]);
        EXPECT_NEAR(figures[r * 3], -p[targets[r]], 1e-10);
        EXPECT_NEAR(figures[r * 3 + 1], -q[targets[r]], 1e-10);
        EXPECT_NEAR(figures[r * 3 + 2], divergence, 1e-10);
        EXPECT_EQ(choices[r * 2], std::ranges::max_element(p) - p.begin());
        EXPECT_EQ(choices[r * 2 + 1], std::ranges::max_element(q) - q.begin());
      }
    }
  }
}

TEST_P(Statistics, RowSumsAreExact) {
  for (const Shape& shape : {Shape{3, 0}, Shape{3, 37}, Shape{140, 530}, Shape{2, 9001}}) {
    for (const Layout layout : kLayouts) {
      const Tensor codes = Tensor::input(
          DType::Int8, shape, [](auto r, auto c) { return 140 * noise(r, c, 3) - 10; }, layout);
      const Tensor sums = Tensor::output(DType::Int32, {shape[0]});
      row_sums({}, codes, sums);
      EXPECT_TRUE(sums.holds([&](auto, int64_t r) {
        double sum = 0;
        for (int64_t c = 0; c < shape[1]; ++c) sum += codes.at(r, c);
        return sum;
      }));
    }
  }
}

}  // namespace
}  // namespace narrowbit::test
