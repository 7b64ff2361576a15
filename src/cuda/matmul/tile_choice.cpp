#include "cuda/matmul/tile_choice.hpp"

#include <bit>

namespace narrowbit::cuda {
namespace {

int stage_bytes(const Matmul& problem, const MatmulPlan& plan) {
  return sm90_stage_bytes(plan.channels, plan.tokens, element_bytes(problem.a.dtype),
                          problem.scales_vary_along_k());
}

bool tma_can_address(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kMaxSize = INT32_MAX - 4096;  // a tile may overhang the edge
  return has_aligned_rows(matrix) && rows <= kMaxSize && columns <= kMaxSize &&
         matrix.row_stride >= columns && matrix.row_stride < (std::int64_t{1} << 38);
}

bool sm90_supports(const Matmul& problem) {
  return problem.k > 0 && problem.a.dtype != DType::Float32 &&
         !(problem.is_weight_only() && problem.scales_vary_along_k()) &&
         tma_can_address(problem.a, problem.m, problem.k) &&
         tma_can_address(problem.weight, problem.n, problem.k);
}

// TMA stores move 16 bytes at a time, so a row must end on such a boundary too.
bool persistent_supports(const Matmul& problem) {
  return problem.out.dtype != DType::Float32 && problem.zero_points.data == nullptr &&
         problem.n % 8 == 0 && tma_can_address(problem.out, problem.m, problem.n);
}

constexpr int kPromotionBlocks = 8;

MatmulPlan split_plan(const Matmul& problem, const Hardware& hardware) {
  MatmulPlan plan{MatmulKernel::Sm90Split};
  plan.tokens =
      static_cast<int>(std::bit_ceil<std::uint64_t>(clamped<std::int64_t>(problem.m, 16, 128)));
  plan.channels = plan.tokens <= 32 ? 64 : 128;
  const std::int64_t tiles = ceil_div(problem.m, plan.tokens) * ceil_div(problem.n, plan.channels);
  const std::int64_t blocks = ceil_div(problem.k, 128);
  const std::int64_t wanted = hardware.multiprocessors * (plan.channels == 64 ? 2 : 1);
  plan.splits = static_cast<int>(
      clamped<std::int64_t>(smaller(wanted / tiles, blocks / 4), 1, kSm90MaxSplits));
  plan.stages = clamped((plan.channels == 64 ? 48 : 100) * 1024 / stage_bytes(problem, plan), 3,
                        kSm90MaxStages);
  plan.prefetch_blocks = 8;
  plan.promotion_blocks = kPromotionBlocks;
  return plan;
}

MatmulPlan persistent_plan(const Matmul& problem, const Hardware& hardware) {
  MatmulPlan plan{MatmulKernel::Sm90Persistent, 128, 128};
  const int widest = problem.scales_vary_along_k() ? 128 : problem.is_weight_only() ? 192 : 256;
  std::int64_t least_cost = INT64_MAX;
  for (int tokens = 128; tokens <= widest; tokens += 64) {
    const std::int64_t pairs = ceil_div(problem.m, tokens) * ceil_div(problem.n, 256);
    const std::int64_t cost = ceil_div(pairs, hardware.multiprocessors / 2) * (tokens + 32);
    if (cost <= least_cost) least_cost = cost, plan.tokens = tokens;
  }
  plan.stages =
      (kSm90SharedBytes - kSm90HeaderBytes - kSm90StagingBytes) / stage_bytes(problem, plan);
  plan.prefetch_blocks = plan.stages;
  plan.promotion_blocks = kPromotionBlocks;
  plan.band_tiles = 8;
  return plan;
}

}  // namespace

bool has_aligned_rows(const Matrix& matrix) {
  return matrix.column_stride == 1 && reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 &&
         matrix.row_stride * element_bytes(matrix.dtype) % 16 == 0;
}

int shared_bytes(const Matmul& problem, const MatmulPlan& plan) {
  const int ring = plan.stages * stage_bytes(problem, plan);
  if (plan.kernel == MatmulKernel::Sm90Persistent)
    return kSm90HeaderBytes + kSm90StagingBytes + ring;
  return kSm90HeaderBytes + larger(ring, plan.tokens * (plan.channels + 4) * 4);
}

MatmulPlan choose_matmul_plan(const Matmul& problem, const Hardware& hardware) {
  if (!hardware.hopper || !sm90_supports(problem)) {
    return problem.m <= 64 ? MatmulPlan{MatmulKernel::Sm80, 32, 16}
                           : MatmulPlan{MatmulKernel::Sm80, 128, 128};
  }
  const std::int64_t tiles = ceil_div(problem.m, 128) * ceil_div(problem.n, 128);
  if (problem.m > 128 && 2 * tiles > hardware.multiprocessors && persistent_supports(problem)) {
    return persistent_plan(problem, hardware);
  }
  return split_plan(problem, hardware);
}

std::string to_string(const Matmul& problem, const MatmulPlan& plan) {
  constexpr const char* kNames[] = {"sm80 mma", "sm90 wgmma", "sm90 persistent wgmma"};
  std::string text = kNames[static_cast<int>(plan.kernel)];
  text += ", " + to_string(problem.a.dtype) + " x " + to_string(problem.weight.dtype);
  if (problem.scales_vary_along_k()) text += " with block scales";
  text += ", " + std::to_string(plan.tokens) + "x" + std::to_string(plan.channels) + " tiles";
  if (plan.splits > 1) text += ", K split " + std::to_string(plan.splits) + " ways";
  if (!has_aligned_rows(problem.a) || !has_aligned_rows(problem.weight))
    text += ", unaligned loads";
  return text;
}

}  // namespace narrowbit::cuda
