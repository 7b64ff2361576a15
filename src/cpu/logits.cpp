// Compares two models' logits, reading each from memory once.
#include <algorithm>
#include <cstdint>
#include <utility>

#include "cpu/backend.hpp"
#include "cpu/kernels/table.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"
#include "cpu/strided.hpp"
#include "problems/logit_sums.hpp"

namespace narrowbit::cpu {
namespace {

// Decodes runs of one model's logits, and finds those that exceed all before them.
class LogitRuns {
 public:
  explicit LogitRuns(const Matrix& logits) : logits_(logits), runs_(logits, kRunLength) {}

  // Returns the largest logit so far and its first column.
  std::pair<float, std::int64_t> read(std::int64_t row, std::int64_t column, std::int64_t count,
                                      const SoftmaxSums& before) {
    const Kernels& kernels = active_kernels();
    kernels.decode(runs_.read(logits_.offset(row, column), count), logits_.dtype, count, 0, 1,
                   values_.data());
    RowRange range{.high = before.top};
    kernels.extend_bounds(values(), count, range);
    if (range.high == before.top) return {before.top, before.choice};
    return {range.high, column + (std::find(values(), values() + count, range.high) - values())};
  }

  [[nodiscard]] const float* values() const { return values_.data(); }

 private:
  Matrix logits_;
  Runs runs_;
  Scratch<float> values_{kRunLength};
};

}  // namespace

void run(const LogitComparison& problem) {
  const Kernels& kernels = active_kernels();
  const std::int64_t grain = elementwise_grain(problem.columns);
  parallel_for(problem.rows, grain, [&](std::int64_t begin, std::int64_t end) {
    LogitRuns reference(problem.reference);
    LogitRuns candidate(problem.candidate);
    for (std::int64_t row = begin; row < end; ++row) {
      LogitSums sums;
      for_each_run(problem.columns, kRunLength, [&](std::int64_t column, std::int64_t count) {
        const auto expected = reference.read(row, column, count, sums.reference);
        const auto found = candidate.read(row, column, count, sums.candidate);
        sums.raise_reference(expected.first, expected.second);
        sums.candidate.raise(found.first, found.second);
        kernels.add_logits(reference.values(), candidate.values(), count, sums);
      });
      sums.write(problem, row);
    }
  });
}

}  // namespace narrowbit::cpu
