#include "cuda/matmul/plan.hpp"

namespace narrowbit::cuda {

StageShape stage_shape(const Matmul& problem) {
  if (problem.is_four_bit()) return kFourBitStage;
  return eight_bit_stage(element_bytes(problem.a.dtype), problem.scales_vary_along_k());
}

int shared_bytes(const Matmul& problem, const MatmulPlan& plan) {
  const int sums = sum_tile_bytes(plan.channels, plan.tokens);
  if (plan.kernel == MatmulKernel::FourBitSliced)
    return kDecodeTableBytes + plan.splits * (kSlicedWarpBytes + sums);
  const StageShape stage = stage_shape(problem);
  const int ring =
      stage.table_bytes + plan.crews * plan.stages * stage.bytes(plan.channels, plan.tokens);
  if (plan.kernel == MatmulKernel::Sm90Persistent)
    return kSm90HeaderBytes + kSm90StagingBytes + ring;
  return kSm90HeaderBytes + larger(ring, plan.crews * sums);
}

bool has_aligned_rows(const Matrix& matrix) {
  return matrix.column_stride == 1 && reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 &&
         matrix.row_stride * element_bytes(matrix.dtype) % 16 == 0;
}

bool tma_can_address(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kMaxSize = INT32_MAX - 4096;  // a tile may overhang the edge
  return has_aligned_rows(matrix) && rows <= kMaxSize && columns <= kMaxSize &&
         matrix.row_stride >= columns && matrix.row_stride < (std::int64_t{1} << 38);
}

std::string to_string(const Matmul& problem, const MatmulPlan& plan) {
  constexpr const char* kNames[] = {"sm80 mma", "sm90 wgmma", "sm90 persistent wgmma",
                                    "sm80 sliced mma", "sm80 fp32"};
  std::string text = kNames[static_cast<int>(plan.kernel)];
  text += ", " + to_string(problem.a.dtype) + " x " +
          (problem.is_four_bit() ? "4 bits" : to_string(problem.weight.dtype));
  if (problem.scales_vary_along_k()) text += " with block scales";
  text += ", " + std::to_string(plan.tokens) + "x" + std::to_string(plan.channels) + " tiles";
  if (const int parts = plan.splits * plan.crews; parts > 1)
    text += ", K split " + std::to_string(parts) + " ways";
  if (!has_aligned_rows(problem.a) || !has_aligned_rows(problem.weight))
    text += ", unaligned loads";
  return text;
}

}  // namespace narrowbit::cuda
