// Reads what the host cannot: the starts of packed sequences, and where a mask hides or biases.
#include "cuda/attention/kernels.hpp"
#include "cuda/attention/sequences.cuh"

namespace narrowbit::cuda {
namespace {

__device__ bool has_bad_start(const SequenceStarts& starts, int sequences, std::int64_t tokens) {
  bool bad = false;
  for (int i = threadIdx.x; i <= sequences; i += blockDim.x)
    bad |= starts.at(i) < (i == 0 ? 0 : starts.at(i - 1)) || starts.at(i) > tokens;
  return __syncthreads_or(bad) != 0;
}

// Bad starts are replaced, so that every query lies outside the sequences.
__global__ void copy_starts(const Attention problem, const AttentionPlan plan) {
  admit_next_kernel();
  await_previous_kernel();
  const int given = problem.packed_sequences;
  const bool bad = has_bad_start(problem.query_starts, given, problem.queries) ||
                   has_bad_start(problem.key_starts, given, problem.keys);
  if (threadIdx.x == 0) plan.counters->has_bad_starts = bad;
  for (int i = threadIdx.x; i <= plan.sequences; i += blockDim.x) {
    const int nearest = clamped(i - 1, 0, given);
    const std::int64_t query = bad || i == 0 ? 0 : problem.query_starts.at(nearest);
    plan.query_starts[i] = i == plan.sequences ? problem.queries : query;
    plan.key_starts[i] = bad ? 0 : problem.key_starts.at(nearest);
  }
}

// A block takes a strip and a tile, and each thread one key. `Dtype` takes a branch out of the
// loop.
template <DType Dtype>
__global__ void __launch_bounds__(kTileKeys)
    summarize(Attention problem, const AttentionPlan plan) {
  problem.mask.dtype = Dtype;
  const unsigned tile = blockIdx.x % plan.key_slots;
  const unsigned strip = blockIdx.x / plan.key_slots % plan.mask_strips;
  const unsigned plane = blockIdx.x / plan.key_slots / plan.mask_strips;
  const unsigned batch = plane / static_cast<unsigned>(plan.mask_heads);
  const unsigned head = plane % static_cast<unsigned>(plan.mask_heads);
  const Sequence sequence(problem, plan, 0);
  const int key = tile * kTileKeys + threadIdx.x;
  // One row of a mask that is broadcast over the queries stands for the last, which sees the most.
  const bool is_broadcast = problem.mask.token_stride == 0;
  const int first = is_broadcast ? sequence.queries - 1 : strip * kStripQueries;
  const int end = key < sequence.keys ? smaller(first + kStripQueries, sequence.queries) : 0;
  admit_next_kernel();
  await_previous_kernel();

  float highest = minus_infinity();
  bool is_biased = false;
#pragma unroll 16
  for (int query = larger(first, key - sequence.diagonal); query < end; ++query) {
    const float bias = problem.bias_at(problem.mask.offset(batch, head, query, key));
    highest = is_nan(bias) ? 0 : larger(highest, bias);
    is_biased |= bias != 0;
  }

  const unsigned keys = __ballot_sync(kWholeWarp, highest >= kAbsorbingBias);
  const unsigned values = __ballot_sync(kWholeWarp, highest > minus_infinity());
  if (threadIdx.x % kWarpSize == 0 && values != 0) {
    const unsigned key_head = head / static_cast<unsigned>(problem.query_heads / problem.key_heads);
    TileUse& use = plan.uses[first_use(problem, plan, batch, key_head) + tile];
    atomicOr(use.keys + threadIdx.x / kWarpSize, keys);
    atomicOr(use.values + threadIdx.x / kWarpSize, values);
  }
  const bool is_seen = __syncthreads_or(values != 0) != 0;
  const TileCover cover = __syncthreads_or(is_biased) != 0 ? TileCover::Mixed : TileCover::Open;
  if (threadIdx.x == 0) plan.covers[blockIdx.x] = is_seen ? cover : TileCover::Hidden;
}

}  // namespace

void check_starts(const Attention& problem, const AttentionPlan& plan, Queue queue) {
  launch<copy_starts>({1, 256}, queue, problem, plan);
}

void summarize_mask(const Attention& problem, const AttentionPlan& plan, Queue queue) {
  const LaunchShape shape{
      checked_grid(plan.mask_batch * plan.mask_heads * plan.mask_strips * plan.key_slots),
      kTileKeys};
  switch (problem.mask.dtype) {
    case DType::UInt8:
      return launch<summarize<DType::UInt8>>(shape, queue, problem, plan);
    case DType::Float16:
      return launch<summarize<DType::Float16>>(shape, queue, problem, plan);
    case DType::BFloat16:
      return launch<summarize<DType::BFloat16>>(shape, queue, problem, plan);
    default:
      return launch<summarize<DType::Float32>>(shape, queue, problem, plan);
  }
}

}  // namespace narrowbit::cuda
