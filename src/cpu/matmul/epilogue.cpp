#include "cpu/matmul/epilogue.hpp"

#include <algorithm>

#include "cpu/matmul/operands.hpp"

namespace narrowbit::cpu {

static_assert(Epilogue::kMaxColumns % kChunk == 0);

Epilogue::Epilogue(const Matmul& problem, const Kernels& kernels)
    : problem_(problem),
      kernels_(kernels),
      bias_runs_(problem.bias, kMaxColumns),
      out_runs_(problem.out, kMaxColumns) {}

void Epilogue::select_columns(std::int64_t first, std::int64_t count) {
  first_ = first;
  count_ = count;
  if (problem_.scales_vary_along_k()) {
    std::fill_n(weight_scales_, count, 1.0F);  // the sums are scaled already
  } else {
    const ScaleGrid scales = problem_.weight_scales;
    for (std::int64_t i = 0; i < count; ++i) weight_scales_[i] = scales.at(first + i);
  }
  if (problem_.bias.data != nullptr) {
    kernels_.decode(bias_runs_.read(problem_.bias.offset(0, first), count), problem_.bias.dtype,
                    count, 0, 1, bias_);
  }
}

void Epilogue::finish_row(std::int64_t row, Word* sums, std::uint32_t excess) {
  RowEpilogue epilogue = {
      .sums = sums,
      .weight_scales = weight_scales_,
      .bias = bias_,
      .a_scale = problem_.scales_vary_along_k() ? 1.0F : problem_.a_scales.at(row),
      .sums_are_integers = has_integer_sums(problem_),
      .excess = excess,
  };
  if (problem_.zero_points.data != nullptr) {
    // Scalar, because the correction needs 64 bits and AVX2 cannot convert those to floats.
    const std::int32_t zero_point = problem_.zero_points.at(row);
    for (std::int64_t i = 0; i < count_; ++i) {
      sums[i] = bits_of(remove_zero_point(static_cast<std::int32_t>(sums[i] - excess), zero_point,
                                          problem_.weight_row_sums.at(first_ + i)));
    }
    epilogue.sums_are_integers = false;
  }
  out_runs_.write(problem_.out.offset(row, first_), count_, [&](void* out) {
    kernels_.finish_row(epilogue, count_, problem_.out.dtype, out);
  });
}

}  // namespace narrowbit::cpu
