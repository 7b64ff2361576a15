// From sums to output: Matmul::result on runs of columns.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/strided.hpp"
#include "problems/matmul.hpp"

namespace narrowbit::cpu {

// One object serves one thread.
class Epilogue {
 public:
  // A multiple of every instruction set's lanes and tile columns. The sums of this many columns and
  // a block of rows fit in L2 beside the activations.
  static constexpr std::int64_t kMaxColumns = 192;

  Epilogue(const Matmul& problem, const Kernels& kernels);

  void select_columns(std::int64_t first, std::int64_t count);

  // Writes the selected columns of `row`. `sums` is a buffer, and may be overwritten.
  void finish_row(std::int64_t row, Word* sums, std::uint32_t excess);

 private:
  const Matmul& problem_;
  const Kernels& kernels_;
  Runs bias_runs_;
  Runs out_runs_;
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
  float weight_scales_[kMaxColumns] = {};
  float bias_[kMaxColumns] = {};
};

}  // namespace narrowbit::cpu
