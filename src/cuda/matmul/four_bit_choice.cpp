// The constants here are fitted to benchmarks/four_bit_sweep on an H100.
#include "cuda/matmul/four_bit_choice.hpp"

#include <bit>
#include <limits>

namespace narrowbit::cuda {
namespace {

constexpr int kBlockOverheadBytes = 1024;  // of shared memory, which CUDA keeps for each block

// Their kernels number rows, columns and chunks in 32 bits, and take one scale for a chunk, which
// NVFP4 has two of.
bool tensor_cores_support(const Matmul& problem) {
  return problem.k > 0 && problem.k % kChunkDepth == 0 &&
         problem.four_bit.format != FourBitFormat::Nvfp4 && problem.a.dtype != DType::Float32 &&
         tma_can_address(problem.a, problem.m, problem.k) &&
         tma_can_address(problem.weight, problem.n, problem.k / 2) &&
         problem.n * (problem.k / kChunkDepth) <= INT32_MAX;
}

// The fewest warps that take the fewest turns, unless shared memory holds fewer still.
MatmulPlan sliced_plan(const Matmul& problem, const Hardware& hardware) {
  MatmulPlan plan{MatmulKernel::FourBitSliced, kSlicedChannels, problem.m <= 8 ? 8 : 16};
  // Two blocks of half the size hide each other's barriers, but load the tokens twice.
  const bool halves = problem.m <= 8 && problem.n > 24 * std::int64_t{hardware.multiprocessors};
  const std::int64_t slices = ceil_div(problem.k, kSliceDepth);
  for (int most = kSlicedMaxWarps / (halves ? 2 : 1);; --most) {
    plan.splits = static_cast<int>(ceil_div(slices, ceil_div(slices, most)));
    if (most == 1 || shared_bytes(problem, plan) <= hardware.shared_bytes) break;
  }
  const int fitting = hardware.shared_bytes / (shared_bytes(problem, plan) + kBlockOverheadBytes);
  plan.resident_blocks = clamped(fitting, 1, kSlicedMaxWarps / plan.splits);
  return plan;
}

// How many blocks the busiest multiprocessor gets. A cluster stays within a group of at most 18.
std::int64_t busiest_load(const Matmul& problem, const MatmulPlan& plan, const Hardware& hardware) {
  constexpr int kGroupSize = 18;
  const std::int64_t tiles = ceil_div(problem.n, plan.channels) * ceil_div(problem.m, plan.tokens);
  if (plan.splits <= 2) return ceil_div(tiles * plan.splits, hardware.multiprocessors);
  const int groups = larger(hardware.multiprocessors / kGroupSize, 1);
  return ceil_div(ceil_div(tiles, groups) * plan.splits, kGroupSize);
}

int resident_blocks(const MatmulPlan& plan, std::int64_t load) {
  const int most =
      plan.crews > 1 ? 1 : 1 + (plan.channels == 64 ? 1 : 0) + (plan.tokens <= 32 ? 1 : 0);
  return static_cast<int>(smaller<std::int64_t>(load, most));
}

int ring_stages(const MatmulPlan& plan, int resident) {
  const int budget = kSm90SharedBytes / resident - (resident > 1 ? kBlockOverheadBytes : 0);
  const int stage = plan.crews * kFourBitStage.bytes(plan.channels, plan.tokens);
  // A fourth stage of the largest tile would leave L1 no room for the scales.
  const int useful = plan.channels == 128 && plan.tokens == 128 ? 3 : 4;
  return smaller((budget - kSm90HeaderBytes - kDecodeTableBytes) / stage, useful);
}

// Microseconds, near enough to rank plans.
double estimate(const Matmul& problem, const MatmulPlan& plan, const Hardware& hardware) {
  const std::int64_t blocks = busiest_load(problem, plan, hardware);
  const auto load = static_cast<double>(blocks);
  const auto waves = static_cast<double>(ceil_div(blocks, resident_blocks(plan, blocks)));
  const auto rows = static_cast<double>(smaller<std::int64_t>(problem.m, plan.tokens));
  const auto stages = static_cast<double>(
      ceil_div(ceil_div(problem.k, kStageDepth), std::int64_t{plan.splits} * plan.crews));

  const double work =
      plan.crews * (plan.channels / 64.0 * (0.11 + 0.00083 * plan.tokens) + 0.0018 * rows);
  const double latency = 0.44 + 0.00068 * plan.tokens;
  const double main_loop = stages * larger(load * work, waves * latency);
  const double reading_weights =
      static_cast<double>(problem.n) * static_cast<double>(problem.k) / 5.6e6;

  const double epilogue = 2.5e-4 * plan.channels * rows;
  const double reduction = plan.splits > 1 ? 0.9 + 0.02 * plan.splits : 0;
  return larger(main_loop, reading_weights) + 0.1 * main_loop + load * (epilogue + reduction) +
         1.8 * waves;
}

MatmulPlan sm90_plan(const Matmul& problem, const Hardware& hardware) {
  const auto widest =
      static_cast<int>(std::bit_ceil<std::uint64_t>(clamped<std::int64_t>(problem.m, 16, 128)));
  const auto most_parts =
      static_cast<int>(smaller<std::int64_t>(ceil_div(problem.k, kStageDepth), kSm90MaxSplits));
  MatmulPlan best;
  double best_time = std::numeric_limits<double>::infinity();
  for (const FourBitTile& tile : kSm90FourBitTiles) {
    if (tile.tokens > widest || tile.tokens < smaller(widest, 64)) continue;
    MatmulPlan plan{MatmulKernel::Sm90Split, tile.channels, tile.tokens};
    plan.crews = tile.crews;
    for (; plan.splits * plan.crews <= most_parts; ++plan.splits) {
      const double time = estimate(problem, plan, hardware);
      if (time < best_time) best = plan, best_time = time;
    }
  }
  best.stages = ring_stages(best, resident_blocks(best, busiest_load(problem, best, hardware)));
  return best;
}

}  // namespace

MatmulPlan choose_four_bit_plan(const Matmul& problem, const Hardware& hardware) {
  if (!tensor_cores_support(problem))
    return {MatmulKernel::FourBitGeneral, kGeneralTile, kGeneralTile};
  // Each of the sliced kernel's blocks loads every token. Only a narrow layer makes up for 16 of
  // them, since the other kernel has too few tiles there to fill the GPU.
  const bool is_narrow = problem.n <= 1024 && problem.k <= 4096;
  const bool sliced = !hardware.hopper || problem.m <= (is_narrow ? 16 : 8);
  return sliced ? sliced_plan(problem, hardware) : sm90_plan(problem, hardware);
}

bool dequantizing_is_faster(const Matmul& problem, const Hardware& hardware) {
  if (!tensor_cores_support(problem)) return problem.m > 16;
  return problem.m > (hardware.hopper ? 896 : 96);
}

}  // namespace narrowbit::cuda
