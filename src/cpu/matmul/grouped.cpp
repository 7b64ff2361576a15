// A grouped matmul is one matmul for each expert, on a dense copy of the rows that chose it.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"
#include "cpu/strided.hpp"
#include "narrowbit/quantized_matrix.hpp"

namespace narrowbit::cpu {
namespace {

// Bounds the copies, and is enough to share the decoding of a weight.
constexpr std::int64_t kMaxBatchRows = 1024;

using Rows = std::span<const std::int64_t>;

// The output's rows by expert. Those whose id is out of range follow the last expert's.
class RowsByExpert {
 public:
  explicit RowsByExpert(const GroupedMatmul& problem)
      : starts_(problem.experts + 2), rows_(problem.stack.m) {
    std::vector<int> experts(rows_.size());
    for (std::int64_t row = 0; row < problem.stack.m; ++row) {
      experts[row] = problem.expert_of(row);
      ++starts_[experts[row]];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (std::int64_t row = problem.stack.m - 1; row >= 0; --row)
      rows_[--starts_[experts[row]]] = row;
  }

  [[nodiscard]] Rows of(std::int64_t expert) const {
    return Rows(rows_).subspan(starts_[expert], starts_[expert + 1] - starts_[expert]);
  }

 private:
  std::vector<std::int64_t> starts_;
  std::vector<std::int64_t> rows_;
};

std::byte* address(const Matrix& matrix, std::int64_t row, std::int64_t column = 0) {
  return static_cast<std::byte*>(matrix.data) +
         matrix.offset(row, column) * element_bytes(matrix.dtype);
}

void copy_row(const Matrix& source, std::int64_t source_row, const Matrix& out,
              std::int64_t out_row, std::int64_t count) {
  if (count == 0) return;  // there may be no memory
  copy_strided(address(source, source_row), source.column_stride, address(out, out_row),
               out.column_stride, count, element_bytes(source.dtype));
}

class ExpertMultiplier {
 public:
  explicit ExpertMultiplier(const GroupedMatmul& problem)
      : problem_(problem),
        stack_(problem.stack),
        capacity_(smaller(stack_.m, kMaxBatchRows)),
        scales_per_row_(stack_.a_scales.block_stride == 0 ? 1 : ceil_div(stack_.k, kBlockSize)),
        a_(capacity_ * stack_.k * element_bytes(stack_.a.dtype)),
        a_scales_(capacity_ * scales_per_row_),
        out_(capacity_ * problem.channels() * element_bytes(stack_.out.dtype)) {}

  // Up to kMaxBatchRows rows.
  void multiply(std::int64_t expert, Rows rows) const {
    const Matmul batch = describe(expert, std::ssize(rows));
    parallel_for(batch.m, elementwise_grain(batch.k), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        const std::int64_t token = rows[i] / problem_.routes;
        copy_row(stack_.a, token, batch.a, i, batch.k);
        for (std::int64_t block = 0; block < scales_per_row_; ++block) {
          a_scales_.data()[i * scales_per_row_ + block] = stack_.a_scales.at(token, block);
        }
      }
    });
    run(batch);
    parallel_for(batch.m, elementwise_grain(batch.n), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i)
        copy_row(batch.out, i, stack_.out, rows[i], batch.n);
    });
  }

  void clear(Rows rows) const {
    const Matrix zeros{out_.data(), stack_.out.dtype};
    std::fill_n(out_.data(), problem_.channels() * element_bytes(zeros.dtype), std::byte{});
    for (const std::int64_t row : rows) copy_row(zeros, 0, stack_.out, row, problem_.channels());
  }

 private:
  [[nodiscard]] Matmul describe(std::int64_t expert, std::int64_t rows) const {
    Matmul batch = stack_;
    batch.m = rows;
    batch.n = problem_.channels();
    batch.a = {a_.data(), stack_.a.dtype, batch.k};
    batch.out = {out_.data(), stack_.out.dtype, batch.n};
    if (stack_.a_scales.data != nullptr) {
      batch.a_scales = {a_scales_.data(), scales_per_row_, scales_per_row_ > 1 ? 1 : 0};
    }
    const std::int64_t first = expert * batch.n;
    if (batch.k > 0) batch.weight.data = address(stack_.weight, first);
    if (stack_.bias.data != nullptr) batch.bias.data = address(stack_.bias, 0, first);
    if (stack_.weight_scales.data != nullptr)
      batch.weight_scales.data = stack_.weight_scales.address(first, 0);
    return batch;
  }

  const GroupedMatmul& problem_;
  const Matmul& stack_;
  std::int64_t capacity_;
  std::int64_t scales_per_row_;
  Scratch<std::byte> a_;
  Scratch<float> a_scales_;
  Scratch<std::byte> out_;
};

}  // namespace

void run(const GroupedMatmul& problem) {
  const RowsByExpert sorted(problem);
  const ExpertMultiplier multiplier(problem);
  for (std::int64_t expert = 0; expert < problem.experts; ++expert) {
    const Rows rows = sorted.of(expert);
    for_each_run(std::ssize(rows), kMaxBatchRows, [&](std::int64_t first, std::int64_t count) {
      multiplier.multiply(expert, rows.subspan(first, count));
    });
  }
  multiplier.clear(sorted.of(problem.experts));
}

// The method is that of an expert with its fair share of the rows.
std::string kernel_name(const GroupedMatmul& problem) {
  Matmul typical = problem.stack;
  typical.m = ceil_div(typical.m, problem.experts);
  return kernel_name(typical) + ", by expert";
}

}  // namespace narrowbit::cpu
