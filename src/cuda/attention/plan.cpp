#include "cuda/attention/plan.hpp"

#include <bit>
#include <stdexcept>

#include "cuda/carver.hpp"

namespace narrowbit::cuda {
namespace {

constexpr std::int64_t kBandBytes = std::int64_t{12} << 20;

int slots(const Attention& problem, const AttentionPlan& plan, std::int64_t tokens, int size) {
  return static_cast<int>(problem.is_packed() ? tokens / size + plan.sequences
                                              : ceil_div(tokens, size));
}

void cut_into_tiles(const Attention& problem, AttentionPlan& plan) {
  if (problem.packed_sequences > kMaxTokens)
    throw std::invalid_argument("attention: there are more than 2^30 packed sequences");
  if (problem.is_packed()) plan.sequences = static_cast<int>(problem.packed_sequences) + 2;
  const std::int64_t keys = problem.is_packed()
                                ? problem.keys
                                : visible_keys(problem.causal, problem.queries, problem.keys);
  plan.key_slots = slots(problem, plan, keys, kTileKeys);
  plan.query_slots = slots(problem, plan, problem.queries, plan.block_queries);
  plan.blocks = problem.batch * problem.query_heads * plan.query_slots;

  const std::int64_t head_bytes =
      larger<std::int64_t>(keys, 1) * (problem.channels + problem.value_channels);
  const std::int64_t band_key_heads =
      clamped<std::int64_t>(kBandBytes / head_bytes, 1, problem.batch * problem.key_heads);
  plan.band_heads = static_cast<int>(band_key_heads * (problem.query_heads / problem.key_heads));

  if (problem.mask.data == nullptr) return;
  plan.mask_batch = problem.mask.batch_stride == 0 ? 1 : problem.batch;
  plan.mask_heads = problem.mask.head_stride == 0 ? 1 : problem.query_heads;
  plan.mask_strips = problem.mask.token_stride == 0
                         ? 1
                         : static_cast<int>(ceil_div(problem.queries, kStripQueries));
}

void cut_last_blocks(const Hardware& hardware, AttentionPlan& plan) {
  plan.whole_blocks = plan.blocks;
  const int left = static_cast<int>(plan.blocks % hardware.multiprocessors);
  if (!plan.hopper || left == 0) return;
  const int strips = plan.block_queries / kStripQueries;
  const int pieces = smaller(hardware.multiprocessors / left, strips);
  plan.whole_blocks -= left;
  plan.cut_blocks = left;
  plan.piece_queries = static_cast<int>(ceil_div(strips, pieces)) * kStripQueries;
  plan.blocks = plan.whole_blocks + std::int64_t{left} * pieces;
}

void lay_out_workspace(const Attention& problem, AttentionPlan& plan) {
  const std::int64_t heads = problem.batch * problem.key_heads;
  const std::int64_t statistics = heads * plan.sequences * plan.statistics_channels;
  const std::int64_t starts = problem.is_packed() ? plan.sequences + 1 : 0;
  Carver carver(problem.workspace);
  carver.take(plan.counters, 1);
  carver.take(plan.progress, heads * plan.sequences);
  carver.take(plan.totals, statistics);
  carver.take(plan.key_means, statistics);
  carver.take(plan.value_scales, statistics);
  carver.take(plan.uses,
              plan.mask_batch * smaller(plan.mask_heads, problem.key_heads) * plan.key_slots);
  plan.cleared_bytes = carver.used();
  carver.take(plan.query_starts, starts);
  carver.take(plan.key_starts, starts);
  carver.take(plan.covers, plan.mask_batch * plan.mask_heads * plan.mask_strips * plan.key_slots);
  carver.take(plan.key_scales, heads * plan.key_slots * kTileScales);
  carver.take(plan.tiles, heads * plan.key_slots * (plan.key_bytes() + plan.value_bytes()));
  plan.bytes = carver.used();
}

}  // namespace

AttentionPlan plan_attention(const Attention& problem, const Hardware& hardware) {
  const int widest = larger(problem.channels, problem.value_channels);
  AttentionPlan plan;
  plan.hopper = hardware.hopper;
  plan.head_size = static_cast<int>(std::bit_ceil<unsigned>(larger(widest, 64)));
  plan.block_queries = kStripQueries * (plan.hopper ? sm90_strips(plan.head_size) : kSm80Strips);
  plan.stored_key_channels = static_cast<int>(round_up(problem.channels, kCellBytes));
  plan.stored_value_channels =
      plan.hopper ? static_cast<int>(round_up(problem.value_channels, kValueRun)) : 0;
  plan.statistics_channels = static_cast<int>(round_up(widest, kValueRun));
  cut_into_tiles(problem, plan);
  cut_last_blocks(hardware, plan);
  lay_out_workspace(problem, plan);
  return plan;
}

std::string to_string(const AttentionPlan& plan) {
  return std::string(plan.hopper ? "sm90 attention int8 x fp8" : "sm80 attention int8 x 16-bit") +
         ", head size " + std::to_string(plan.head_size);
}

}  // namespace narrowbit::cuda
