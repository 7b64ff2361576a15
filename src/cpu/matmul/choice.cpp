// Picks the method for a matmul.
#include <cstdint>
#include <string>

#include "cpu/backend.hpp"
#include "cpu/matmul/methods.hpp"
#include "narrowbit/runtime.hpp"

namespace narrowbit::cpu {
namespace {

// Streaming decodes the weight again for every four rows. Measured with AVX2, tiles catch up here.
constexpr std::int64_t kFewestTiledRows = 16;

bool is_streamed(const Matmul& problem, const Kernels& kernels) {
  if (!problem.is_four_bit()) {
    return problem.m < kFewestTiledRows && problem.k > 0 && problem.weight.column_stride == 1;
  }
  // 4-bit codes cost tiles more to decode, and only a full panel makes up for that.
  const bool has_few_rows = problem.m < larger<std::int64_t>(kFewestTiledRows, kernels.panel_rows);
  return has_few_rows && problem.k % kUnit == 0 && problem.k >= kFourBitChunk;
}

const char* weight_format(const Matmul& problem) {
  if (!problem.is_four_bit()) return problem.weight.dtype == DType::Int8 ? "int8" : "fp8";
  return format_name(problem.four_bit.format);
}

}  // namespace

void run(const Matmul& problem) {
  const Kernels& kernels = active_kernels();
  if (is_streamed(problem, kernels)) {
    multiply_streamed(problem, kernels);
  } else {
    multiply_tiled(problem, kernels);
  }
}

std::string kernel_name(const Matmul& problem) {
  std::string name = to_string(active_cpu_isa());
  name += ' ';
  name += weight_format(problem);
  if (problem.is_weight_only()) name += " weight-only";
  if (problem.scales_vary_along_k()) name += " block-scaled";
  return name + (is_streamed(problem, active_kernels()) ? " streamed" : " tiled");
}

}  // namespace narrowbit::cpu
