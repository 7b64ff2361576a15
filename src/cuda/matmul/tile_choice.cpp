#include "cuda/matmul/tile_choice.hpp"

#include <bit>
#include <limits>

#include "cuda/matmul/four_bit_choice.hpp"

namespace narrowbit::cuda {
namespace {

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

// Promoting about every 1536 values of K costs a few percent, and keeps the tensor cores' error
// under a tenth of the quantization error; see docs/operations.md.
constexpr int kPromotionBlocks = 12;
// Deeper rings were no faster.
constexpr int kUsefulStages = 10;

// Each band reads the weights again, so tokens that stay in L2 are one. Otherwise eight tiles of
// 256 tokens and their weights make a near-square for an H100's 66 pairs.
int band_tiles(const Matmul& problem, int tokens) {
  constexpr std::int64_t kCachedBytes = std::int64_t{16} << 20;
  const bool are_cached = problem.m * problem.k * element_bytes(problem.a.dtype) <= kCachedBytes;
  return are_cached ? static_cast<int>(ceil_div(problem.m, tokens)) : 8;
}

std::int64_t block_count(const Matmul& problem, const MatmulPlan& plan) {
  const std::int64_t channel_tiles = ceil_div(problem.n, plan.channels);
  return ceil_div(problem.m, plan.tokens) * (plan.kernel == MatmulKernel::Sm90Persistent
                                                 ? round_up(channel_tiles, 2)
                                                 : channel_tiles * plan.splits);
}

// Microseconds, near enough to rank plans. The constants are fitted to benchmarks/plan_sweep on an
// H100, where the plan that this ranks first is on average within 2% of the fastest.
double estimate(const Matmul& problem, const MatmulPlan& plan, const Hardware& hardware) {
  const bool persistent = plan.kernel == MatmulKernel::Sm90Persistent;
  const double token_bytes = element_bytes(problem.a.dtype);
  const auto rows = static_cast<double>(smaller<std::int64_t>(problem.m, plan.tokens));
  // Clusters larger than two leave some multiprocessors idle.
  const int slots = larger(hardware.multiprocessors * (plan.splits > 2 ? 10 : 11) / 11, 1);
  const auto waves = static_cast<double>(ceil_div(block_count(problem, plan), slots));

  const double multiplying = 1.5e-5 * plan.channels * (plan.tokens + 32) * token_bytes;
  const double loading = 1.1e-3 * (plan.channels + rows * token_bytes / (persistent ? 2 : 1));
  const double latency = problem.is_weight_only()        ? 0.35
                         : problem.scales_vary_along_k() ? 0.25
                                                         : 0.14;
  const auto stages = static_cast<double>(ceil_div(ceil_div(problem.k, kStageDepth), plan.splits));
  const double main_loop = stages * larger(waves * larger(multiplying, loading), latency);
  const double reading_weights =
      static_cast<double>(problem.n) * static_cast<double>(problem.k) / 3e6;

  const double epilogue = plan.channels * rows * (persistent ? 0.8e-4 : 1.8e-4);
  const double reduction = plan.splits > 1 ? 0.4 + 0.094 * plan.splits : 0;
  return larger(main_loop, reading_weights) + 0.1 * main_loop + waves * (epilogue + reduction);
}

int ring_stages(const Matmul& problem, const MatmulPlan& plan, const Hardware& hardware) {
  const int stage_bytes = stage_shape(problem).bytes(plan.channels, plan.tokens);
  const auto fitting = [&](int bytes) {
    return smaller((bytes - kSm90HeaderBytes) / stage_bytes, kUsefulStages);
  };
  if (plan.kernel == MatmulKernel::Sm90Persistent)
    return fitting(kSm90SharedBytes - kSm90StagingBytes);
  // With several waves, two blocks on a multiprocessor hide each other's start and end.
  const int when_shared = fitting(kSm90SharedBytes / 2 - 512);
  const bool shares = block_count(problem, plan) > hardware.multiprocessors && when_shared >= 3;
  return shares ? when_shared : fitting(kSm90SharedBytes);
}

MatmulPlan sm80_plan(std::int64_t tokens) {
  return tokens <= 64 ? MatmulPlan{MatmulKernel::Sm80, 32, 16}
                      : MatmulPlan{MatmulKernel::Sm80, 128, 128};
}

MatmulPlan choose_sm90_plan(const Matmul& problem, const Hardware& hardware) {
  MatmulPlan best{MatmulKernel::Sm90Split, 64, 16};
  double best_time = std::numeric_limits<double>::infinity();
  const auto consider = [&](MatmulKernel kernel, int channels, int tokens, int splits) {
    const MatmulPlan plan{
        kernel, channels, tokens, 0, splits, kPromotionBlocks, band_tiles(problem, tokens)};
    const double time = estimate(problem, plan, hardware);
    if (time < best_time) best = plan, best_time = time;
  };
  const auto narrowest =
      static_cast<int>(std::bit_ceil<std::uint64_t>(clamped<std::int64_t>(problem.m, 16, 64)));
  for (const int splits : {1, 2, 3, 4, 6, kSm90MaxSplits}) {
    if (splits > ceil_div(problem.k, kStageDepth)) break;
    consider(MatmulKernel::Sm90Split, 64, narrowest, splits);
    if (problem.m <= 64) continue;
    consider(MatmulKernel::Sm90Split, 64, 128, splits);
    consider(MatmulKernel::Sm90Split, 128, 128, splits);
  }
  if (problem.m > 64 && persistent_supports(problem)) {
    for (const int tokens : {128, 192, 224, 256}) {
      if (problem.scales_vary_along_k() && tokens > 128) break;
      consider(MatmulKernel::Sm90Persistent, 128, tokens, 1);
    }
  }
  best.stages = ring_stages(problem, best, hardware);
  return best;
}

}  // namespace

MatmulPlan choose_matmul_plan(const Matmul& problem, const Hardware& hardware) {
  if (problem.is_four_bit()) return choose_four_bit_plan(problem, hardware);
  if (!hardware.hopper || !sm90_supports(problem)) return sm80_plan(problem.m);
  return choose_sm90_plan(problem, hardware);
}

MatmulPlan choose_grouped_plan(const Matmul& problem, std::int64_t experts,
                               const Hardware& hardware) {
  // Routing is uneven, and an expert that needs a second tile has its weight read twice.
  const std::int64_t tokens = ceil_div(2 * problem.m, experts);
  if (!hardware.hopper || !sm90_supports(problem)) return sm80_plan(tokens);
  const auto width =
      static_cast<int>(std::bit_ceil<std::uint64_t>(clamped<std::int64_t>(tokens, 16, 128)));
  // An expert's K is short, so several small blocks on a multiprocessor hide each other's epilogue.
  return {MatmulKernel::Sm90Split, 64, width, width == 128 ? 3 : 4, 1, kPromotionBlocks};
}

}  // namespace narrowbit::cuda
