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

bool is_streamed(const Matmul& problem) {
  return !problem.is_four_bit() && problem.m < kFewestTiledRows && problem.k > 0 &&
         problem.weight.column_stride == 1;
}

const char* weight_format(const Matmul& problem) {
  if (!problem.is_four_bit()) return problem.weight.dtype == DType::Int8 ? " int8" : " fp8";
  if (problem.four_bit.format == FourBitFormat::Int4) return " int4";
  return problem.four_bit.format == FourBitFormat::Nf4 ? " nf4" : " fp4";
}

}  // namespace

void run(const Matmul& problem) {
  const Kernels& kernels = active_kernels();
  if (is_streamed(problem)) {
    multiply_streamed(problem, kernels);
  } else {
    multiply_tiled(problem, kernels);
  }
}

std::string kernel_name(const Matmul& problem) {
  std::string name = to_string(active_cpu_isa());
  name += weight_format(problem);
  if (problem.is_weight_only()) name += " weight-only";
  if (problem.scales_vary_along_k()) name += " block-scaled";
  return name + (is_streamed(problem) ? " streamed" : " tiled");
}

}  // namespace narrowbit::cpu
