// Hopper's matmul for few tokens, where reading the weights is the whole cost. The blocks of a
// cluster each take a part of K, so that even a small N keeps every multiprocessor reading, and add
// up their parts through distributed shared memory, in a fixed order.
#include <cstring>
#include <stdexcept>

#include "cuda/matmul/kernels.hpp"
#include "cuda/matmul/sm90_operands.cuh"

namespace narrowbit::cuda {
namespace {

// The consumer warpgroups, and one producer warp.
template <int Channels>
constexpr int kThreads = Channels / kWarpgroupChannels* kWarpgroupSize + kWarpSize;

template <class Operands, int Channels, int Tokens>
__global__ void __launch_bounds__(kThreads<Channels>)
    sm90_split_matmul(const __grid_constant__ OperandMaps maps,
                      const __grid_constant__ Matmul problem, const MatmulPlan plan) {
  using Sum = typename Operands::Sum;
  using Ring = Pipeline<Operands, Channels, Tokens, false>;
  constexpr int kConsumers = Ring::kConsumerWarps * kWarpSize;
  extern __shared__ __align__(1024) char shared_memory[];
  auto& header = *reinterpret_cast<Header<Channels, Tokens>*>(shared_memory);
  auto& part = *reinterpret_cast<SumTile<Sum, Channels, Tokens>*>(shared_memory + kSm90HeaderBytes);
  Ring ring(header, shared_memory + kSm90HeaderBytes, plan.stages);

  const int rank = blockIdx.x % plan.splits;
  const TileOrigin origin = within_tokens<Tokens>(
      problem, tile_origin(problem, blockIdx.x / plan.splits, Channels, Tokens));
  const int blocks = ceil_div(problem.k, kStageDepth);
  const int first_block = blocks * rank / plan.splits;
  const int end_block = blocks * (rank + 1) / plan.splits;
  const int warp = warp_index();

  admit_next_kernel();
  if (threadIdx.x == 0) maps.prefetch(), ring.init_barriers();
  touch_parameters(problem);
  __syncthreads();
  await_previous_kernel();

  if (warp == Ring::kConsumerWarps) {
    for (int block = first_block; block < end_block; ++block)
      ring.fill(problem, maps, origin, block);
  } else {
    header.terms.load(problem, origin, threadIdx.x, kConsumers);
    Sum sums[Tokens / 2] = {};
    Operands::multiply(ring, warp / 4, end_block - first_block, plan, sums);
    ptx::sync_threads(1, kConsumers);  // the sums overwrite the ring
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) part.store(16 * warp, 8 * j, sums + 4 * j);
  }

  if (plan.splits == 1) {
    __syncthreads();
    if (threadIdx.x >= kConsumers) return;
    return write_tile(problem, origin, header.terms, threadIdx.x, kConsumers,
                      [&](int token, int quad) { return part.quads[token][quad]; });
  }
  ptx::sync_cluster();
  if (threadIdx.x < kConsumers) {
    write_tile(problem, origin, header.terms, rank * kConsumers + threadIdx.x,
               plan.splits * kConsumers, [&](int token, int quad) {
                 uint4 words[kSm90MaxSplits] = {};
#pragma unroll
                 for (int peer = 0; peer < kSm90MaxSplits; ++peer) {
                   if (peer < plan.splits)
                     words[peer] = ptx::load_from_peer(&part.quads[token][quad], peer);
                 }
                 Quad<Sum> total{};
#pragma unroll
                 for (const uint4& bits : words) {
                   Quad<Sum> term;
                   std::memcpy(&term, &bits, sizeof term);
                   total.add(term);
                 }
                 return total;
               });
  }
  ptx::meet_cluster();  // a block's shared memory must outlive its peers' reads
}

template <class Operands, int Channels, int Tokens>
bool launch_if_planned(const Matmul& problem, const MatmulPlan& plan, Queue queue) {
  if (plan.channels != Channels || plan.tokens != Tokens) return false;
  const LaunchShape shape{dim3(tile_count(problem, Channels, Tokens) * plan.splits),
                          kThreads<Channels>, shared_bytes(problem, plan), plan.splits};
  launch<sm90_split_matmul<Operands, Channels, Tokens>>(
      shape, queue, OperandMaps(problem, Channels, Tokens, false), problem, plan);
  return true;
}

}  // namespace

void run_sm90_split(const Matmul& problem, const MatmulPlan& plan, Queue queue) {
  dispatch_product(problem, [&]<class Operands>(Operands) {
    const bool launched = launch_if_planned<Operands, 64, 16>(problem, plan, queue) ||
                          launch_if_planned<Operands, 64, 32>(problem, plan, queue) ||
                          launch_if_planned<Operands, 64, 64>(problem, plan, queue) ||
                          launch_if_planned<Operands, 64, 128>(problem, plan, queue) ||

                          launch_if_planned<Operands, 128, 128>(problem, plan, queue);
    if (!launched) throw std::logic_error("no kernel for " + to_string(problem, plan));
  });
}

}  // namespace narrowbit::cuda
