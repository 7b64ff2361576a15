// Hopper's matmul for few tokens, where reading the weights is the whole cost. The blocks of a
// cluster each take a part of K, so that even a small N keeps every multiprocessor reading, and add
// up their parts through distributed shared memory, in a fixed order.
//
// A block may split its part again among crews, each with a ring and a producer of its own. That
// gives a multiprocessor several warpgroups without a large cluster, which would leave others idle.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/matmul/sm90_pipeline.cuh"
#include "cuda/ptx/load.cuh"

namespace narrowbit::cuda {

// All consumer warpgroups, then a producer warp for each crew.
template <int Channels, int Crews>
constexpr int kSplitThreads = (Channels / kWarpgroupChannels * kWarpgroupSize + kWarpSize) * Crews;

// Two of these blocks barely fit in a multiprocessor's registers. 0 sets no bound.
template <int Channels, int Tokens>
constexpr int kLeastResident = Channels == 128 && Tokens <= 32 ? 2 : 0;

template <class Operands>
__device__ Operands start_product(const Matmul& problem, const ConsumerStart& start) {
  if constexpr (std::is_empty_v<Operands>) {
    return {};
  } else {
    return {problem, start};
  }
}

template <int Crews, class Sum, int Channels, int Tokens>
__device__ Quad<Sum> sum_over_cluster(const SumTile<Sum, Channels, Tokens>* parts, int blocks,
                                      int token, int quad) {
  uint4 words[kSm90MaxSplits] = {};
#pragma unroll
  for (int i = 0; i < kSm90MaxSplits; ++i) {
    if (i / Crews < blocks)
      words[i] = ptx::load_from_peer(&parts[i % Crews].quads[token][quad], i / Crews);
  }
  Quad<Sum> total{};
#pragma unroll
  for (const uint4& bits : words) {
    Quad<Sum> term;
    std::memcpy(&term, &bits, sizeof term);
    total.add(term);
  }
  return total;
}

template <class Operands, int Channels, int Tokens, int Crews>
__global__ void __launch_bounds__(kSplitThreads<Channels, Crews>, kLeastResident<Channels, Tokens>)
    sm90_split_matmul(const __grid_constant__ OperandMaps maps,
                      const __grid_constant__ Matmul problem, const MatmulPlan plan,
                      const __grid_constant__ RowGroups groups) {
  using Sum = typename Operands::Sum;
  using Ring = Pipeline<Operands, Channels, Tokens, false>;
  constexpr int kConsumerWarps = Ring::kConsumerWarps * Crews;
  constexpr int kConsumers = kConsumerWarps * kWarpSize;
  const int warp = warp_index();
  const bool produces = warp >= kConsumerWarps;
  const int crew = Crews == 1 ? 0 : produces ? warp - kConsumerWarps : warp / Ring::kConsumerWarps;

  extern __shared__ __align__(1024) char shared_memory[];
  auto& header = *reinterpret_cast<Header<Channels, Tokens>*>(shared_memory);
  char* tables = shared_memory + kSm90HeaderBytes;
  auto* parts = reinterpret_cast<SumTile<Sum, Channels, Tokens>*>(tables);
  Ring ring(header, tables + Operands::kStage.table_bytes, plan.stages, crew * plan.stages);

  const int rank = blockIdx.x % plan.splits;
  const unsigned tile = blockIdx.x / plan.splits;
  TilePlace place = plain_place(
      problem, within_tokens<Tokens>(problem, tile_origin(problem, tile, Channels, Tokens)),
      Tokens);
  const int blocks = ceil_div(problem.k, kStageDepth);
  const int first_block = blocks * (rank * Crews + crew) / (plan.splits * Crews);
  const int end_block = blocks * (rank * Crews + crew + 1) / (plan.splits * Crews);

  admit_next_kernel();
  if (produces && threadIdx.x % kWarpSize == 0) maps.prefetch(), ring.init_barriers();
  touch_parameters(problem), touch_parameters(groups);
  __syncthreads();
  await_previous_kernel();
  if (groups.tiles != nullptr) place = grouped_place(groups, tile, Channels);
  if (place.tokens == 0) return;
  const TileOrigin origin = place.origin;

  if (produces) {
    for (int block = first_block; block < end_block; ++block)
      ring.fill(problem, maps, origin, block);
  } else {
    const int row = warp % Ring::kConsumerWarps * 16;
    Operands operands = start_product<Operands>(
        problem, {tables, kConsumers, static_cast<int>(origin.channel), row, first_block});
    header.terms.load(problem, origin, threadIdx.x, kConsumers);
    if (place.rows != nullptr && threadIdx.x < place.tokens)
      ptx::prefetch_to_l1(place.rows + threadIdx.x);
    Sum sums[Tokens / 2] = {};
    operands.multiply(ring, row / kWarpgroupChannels, end_block - first_block, plan, sums);
    ptx::sync_threads(1, kConsumers);  // the sums overwrite the tables and the rings
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) parts[crew].store(row, 8 * j, sums + 4 * j);
  }

  if (plan.splits == 1) {
    __syncthreads();
    if (produces) return;
    return write_tile(problem, place, header.terms, threadIdx.x, kConsumers,
                      [&](int token, int quad) {
                        Quad<Sum> total = parts[0].quads[token][quad];
#pragma unroll
                        for (int i = 1; i < Crews; ++i) total.add(parts[i].quads[token][quad]);
                        return total;
                      });
  }
  ptx::sync_cluster();
  if (!produces) {
    write_tile(problem, place, header.terms, rank * kConsumers + threadIdx.x,
               plan.splits * kConsumers, [&](int token, int quad) {
                 return sum_over_cluster<Crews>(parts, plan.splits, token, quad);
               });
  }
  ptx::meet_cluster();  // a block's shared memory must outlive its peers' reads
}

template <class Operands, int Channels, int Tokens, int Crews = 1>
bool launch_if_planned(const Matmul& problem, const MatmulPlan& plan, Queue queue,
                       const RowGroups& groups = {}) {
  if (plan.channels != Channels || plan.tokens != Tokens || plan.crews != Crews ||
      plan.splits * Crews > kSm90MaxSplits)
    return false;
  const LaunchShape shape{checked_grid(tile_count(problem, Channels, Tokens, groups) * plan.splits),
                          kSplitThreads<Channels, Crews>, shared_bytes(problem, plan), plan.splits};
  launch<sm90_split_matmul<Operands, Channels, Tokens, Crews>>(
      shape, queue, OperandMaps(problem, plan), problem, plan, groups);
  return true;
}

}  // namespace narrowbit::cuda
