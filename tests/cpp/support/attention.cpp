#include "support/attention.hpp"

#include <algorithm>
#include <cmath>

namespace narrowbit::test {
namespace {

using std::int64_t;

Values unit_noise(std::uint64_t seed) {
  return [seed](int64_t row, int64_t column) { return std::sqrt(3.0) * noise(row, column, seed); };
}

std::vector<double> as_doubles(const Tensor& tensor) {
  std::vector<double> values;
  for (int64_t r = 0; r < tensor.rows(); ++r) {
    for (int64_t c = 0; c < tensor.columns(); ++c) values.push_back(tensor.at(r, c));
  }
  return values;
}

// What the mask, the diagonal and the packing add to a score.
double bias(const AttentionCase& test, int64_t batch, int64_t head, int64_t query, int64_t key) {
  int64_t first_query = 0, query_end = test.sizes.queries, first_key = 0, key_end = test.sizes.keys;
  if (!test.query_starts.empty()) {
    const auto next =
        std::ranges::upper_bound(test.query_starts, query) - test.query_starts.begin();
    if (next == 0 || next == std::ssize(test.query_starts)) return -HUGE_VAL;
    first_query = test.query_starts[next - 1];
    query_end = test.query_starts[next];
    first_key = test.key_starts[next - 1];
    key_end = test.key_starts[next];
  }
  if (key < first_key || key >= key_end ||
      (test.options.causal == Causal::TopLeft && key - first_key > query - first_query) ||
      (test.options.causal == Causal::BottomRight && key_end - key < query_end - query)) {
    return -HUGE_VAL;
  }
  if (!test.mask) return 0;
  const auto& shape = test.mask->view().shape;
  const double element =
      test.mask->at((batch % shape[0] * shape[1] + head % shape[1]) * shape[2] + query % shape[2],
                    key % shape[3]);
  if (test.mask->dtype() != DType::UInt8) return element;
  return element == 0 ? -HUGE_VAL : 0;
}

}  // namespace

AttentionCase::AttentionCase(const AttentionSizes& s, DType dtype, Layout layout)
    : sizes(s),
      query(Tensor::input(dtype, {s.batch, s.query_heads, s.queries, s.channels}, unit_noise(1),
                          layout)),
      key(Tensor::input(dtype, {s.batch, s.key_heads, s.keys, s.channels}, unit_noise(2), layout)),
      value(Tensor::input(dtype, {s.batch, s.key_heads, s.keys, s.value_channels}, unit_noise(3),
                          layout)),
      out(Tensor::output(dtype, {s.batch, s.query_heads, s.queries, s.value_channels}, layout)),
      log_sum_exp(Tensor::output(DType::Float32, {s.batch, s.query_heads, s.queries})) {}

void AttentionCase::run() const {
  AttentionOptions all = options;
  all.log_sum_exp = log_sum_exp;
  if (mask) all.mask = *mask;
  if (!query_starts.empty()) {
    all.packed = {
        TensorView::contiguous(query_starts.data(), DType::Int64, {std::ssize(query_starts)}),
        TensorView::contiguous(key_starts.data(), DType::Int64, {std::ssize(key_starts)})};
  }
  attention({}, query, key, value, all, out);
}

testing::AssertionResult AttentionCase::is_near_exact() const {
  run();
  const std::vector<double> q = as_doubles(query), k = as_doubles(key), v = as_doubles(value);
  const int64_t size = sizes.channels;
  const int64_t width = sizes.value_channels;
  const double scale = options.scale.value_or(1 / std::sqrt(size));
  std::vector<double> exact(out.rows() * width), spread(exact.size()), logs(out.rows(), -HUGE_VAL);
  for (int64_t row = 0; row < out.rows(); ++row) {
    const int64_t head = row / sizes.queries;
    const int64_t first = head / (sizes.query_heads / sizes.key_heads) * sizes.keys;
    std::vector<double> scores(sizes.keys);
    double peak = -HUGE_VAL;
    for (int64_t j = 0; j < sizes.keys; ++j) {
      scores[j] =
          bias(*this, head / sizes.query_heads, head % sizes.query_heads, row % sizes.queries, j);
      for (int64_t c = 0; c < size && scores[j] > -1e30; ++c)
        scores[j] += scale * q[row * size + c] * k[(first + j) * size + c];
      peak = std::max(peak, scores[j]);
    }
    if (peak == -HUGE_VAL) continue;
    double sum = 0;
    for (const double score : scores) sum += std::exp(score - peak);
    logs[row] = peak + std::log(sum);
    for (int64_t j = 0; j < sizes.keys; ++j) {
      const double weight = std::exp(scores[j] - peak) / sum;
      for (int64_t c = 0; c < width && weight != 0; ++c) {
        exact[row * width + c] += weight * v[(first + j) * width + c];
        spread[row * width + c] += weight * std::abs(v[(first + j) * width + c]);
      }
    }
  }

  // No single result is far off, and together they are within the documented error.
  std::vector<double> usual(width);
  double error = 0;
  double total = 0;
  for (int64_t i = 0; i < std::ssize(exact); ++i) {
    usual[i % width] += spread[i] / static_cast<double>(out.rows());
    error += std::abs(out.at(i / width, i % width) - exact[i]);
    total += std::abs(exact[i]);
  }
  const auto each =
      out.is_near([&](int64_t r, int64_t c) { return exact[r * width + c]; },
                  [&](int64_t r, int64_t c) {
                    return logs[r] == -HUGE_VAL ? 0 : 0.04 * (spread[r * width + c] + usual[c]);
                  });
  if (!each) return each;
  if (error > 0.025 * total)
    return testing::AssertionFailure() << "relative L1 of " << error / total;
  const auto log_at = [&](int64_t head, int64_t i) { return logs[head * sizes.queries + i]; };
  // The lowest bias saturates in powers of two.
  return log_sum_exp.is_near(
      log_at, [&](int64_t head, int64_t i) { return log_at(head, i) < -1e30 ? 2e38 : 0.04; });
}

}  // namespace narrowbit::test
