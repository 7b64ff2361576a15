// Picks the method for a matmul.
#include <string>

#include "cpu/backend.hpp"
#include "cpu/matmul/methods.hpp"
#include "cpu/matmul/operands.hpp"
#include "narrowbit/runtime.hpp"

namespace narrowbit::cpu {
namespace {

bool is_streamed(const Matmul& problem, const Kernels& kernels) {
  // Below one whole panel, tiles leave lanes idle and do not earn back their decoding.
  return problem.m < kernels.panel_rows && problem.k > 0 && problem.weight.column_stride == 1;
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
  name += problem.weight.dtype == DType::Int8 ? " int8" : " fp8";
  if (problem.is_weight_only()) name += " weight-only";
  if (problem.scales_vary_along_k()) name += " block-scaled";
  return name + (is_streamed(problem, active_kernels()) ? " streamed" : " tiled");
}

}  // namespace narrowbit::cpu
