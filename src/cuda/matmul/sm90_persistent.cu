// Hopper's matmul for many tokens, where the tensor cores are the limit. One block stays on each
// multiprocessor, so the next tile's loads overlap this tile's epilogue.
#include <stdexcept>

#include "cuda/matmul/kernels.hpp"
#include "cuda/matmul/sm90_operands.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kChannels = 128;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = 3 * kWarpgroupSize;
// Output leaves 64 tokens at a time, through two buffers for each warpgroup.
constexpr int kPassTokens = 64;
constexpr int kPassBytes = kPassTokens * kWarpgroupChannels * 2;
static_assert(4 * kPassBytes == kSm90StagingBytes);

// A cluster's two blocks take neighbouring channel tiles. Clusters sweep a band of token tiles
// across all channels, so those that run together share both operands in L2.
template <int Tokens, class Body>
__device__ void for_each_tile(const Matmul& problem, const MatmulPlan& plan, Body body) {
  const unsigned token_tiles = ceil_div(problem.m, Tokens);
  const unsigned channel_pairs = ceil_div(problem.n, 2 * kChannels);
  const unsigned band_size = plan.band_tiles * channel_pairs;
  for (unsigned tile = blockIdx.x / 2; tile < token_tiles * channel_pairs; tile += gridDim.x / 2) {
    const unsigned band_start = tile / band_size * plan.band_tiles;
    const unsigned height = smaller<unsigned>(plan.band_tiles, token_tiles - band_start);
    const unsigned within = tile % band_size;
    body(within_tokens<Tokens>(problem, {(band_start + within % height) * Tokens,
                                         (within / height * 2 + blockIdx.x % 2) * kChannels}));
  }
}

// A warpgroup's way out: scale, round, transpose into shared memory, and store with TMA.
template <int Tokens>
class TileWriter {
 public:
  __device__ TileWriter(const CUtensorMap& map, char* staging, int warpgroup)
      : map_(map), buffers_(staging + warpgroup * 2 * kPassBytes), warpgroup_(warpgroup) {}

  template <class Half, class Sum>
  __device__ void write(const Sum (&sums)[Tokens / 2],
                        const EpilogueTerms<kChannels, Tokens>& terms, TileOrigin origin) {
    const int lane = threadIdx.x % kWarpSize;
    const int channel = threadIdx.x / kWarpSize * 16 + lane / 4;
    const float scales[] = {terms.channel_scales[channel], terms.channel_scales[channel + 8]};
    const float bias[] = {terms.bias[channel], terms.bias[channel + 8]};
    // Lanes 0-7 and 8-15 address the two halves of a warp's channels; 16-31 the next 8 tokens.
    const int piece = threadIdx.x / kWarpSize % 4 * 2 + lane / 8 % 2;
    const int lane_offset = (lane / 16 * 8 + lane % 8) * 128 + (piece ^ (lane % 8)) * 16;

#pragma unroll
    for (int pass = 0; pass < Tokens / kPassTokens; ++pass) {
      char* buffer = buffers_ + turn_ * kPassBytes;
      turn_ ^= 1;
#pragma unroll
      for (int row = 0; row < kPassTokens; row += 16) {
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int fragment = (pass * kPassTokens + row) / 8 + i / 2;
          const float2 token_scales =
              reinterpret_cast<const float2*>(terms.token_scales)[4 * fragment + lane % 4];
          const Sum* pair = sums + 4 * fragment + i % 2 * 2;
          pairs[i] = ptx::pack_pair<Half>(
              scale_sum(static_cast<float>(pair[0]), token_scales.x, scales[i % 2], bias[i % 2]),
              scale_sum(static_cast<float>(pair[1]), token_scales.y, scales[i % 2], bias[i % 2]));
        }
        ptx::store_transposed(buffer + row * 128 + lane_offset, pairs);
      }
      ptx::publish_to_tma();
      finish();  // frees the other buffer for the next pass
      ptx::sync_threads(1 + warpgroup_, kWarpgroupSize);
      if (leads()) {
        ptx::store_tile(buffer, map_, origin.token + pass * kPassTokens,
                        origin.channel + warpgroup_ * kWarpgroupChannels);
      }
      __syncwarp();
    }
  }

  __device__ void finish() const {
    if (leads()) ptx::await_store_reads();
    __syncwarp();
  }

 private:
  __device__ static bool leads() { return threadIdx.x % kWarpgroupSize == 0; }

  const CUtensorMap& map_;
  char* buffers_;
  int warpgroup_;
  int turn_ = 0;
};

template <class Operands, int Tokens>
__global__ void __launch_bounds__(kThreads, 1)
    sm90_persistent_matmul(const __grid_constant__ OperandMaps maps,
                           const __grid_constant__ CUtensorMap out_map,
                           const __grid_constant__ Matmul problem, const MatmulPlan plan) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& header = *reinterpret_cast<Header<kChannels, Tokens>*>(shared_memory);
  char* staging = shared_memory + kSm90HeaderBytes;
  Pipeline<Operands, kChannels, Tokens, true> ring(header, staging + kSm90StagingBytes,
                                                   plan.stages);
  const int blocks = ceil_div(problem.k, kStageDepth);
  const int warp = warp_index();

  if (threadIdx.x == 0) maps.prefetch(), ptx::prefetch_map(out_map), ring.init_barriers();
  touch_parameters(problem);
  ptx::sync_cluster();
  admit_next_kernel();
  await_previous_kernel();

  int terms_phase = 0;
  if (warp >= kConsumerWarps) {
    ptx::give_up_registers<40>();
    if (warp == kConsumerWarps) {
      for_each_tile<Tokens>(problem, plan, [&](TileOrigin origin) {
        for (int block = 0; block < blocks; ++block)
          ring.fill(problem, maps, origin, block, blockIdx.x % 2);
      });
    } else if (warp == kConsumerWarps + 1) {
      for_each_tile<Tokens>(problem, plan, [&](TileOrigin origin) {
        header.terms_drained.wait(terms_phase ^= 1);
        header.terms.load(problem, origin, threadIdx.x % kWarpSize, kWarpSize);
        header.terms_filled.arrive();
      });
    }
    ptx::meet_cluster();
  } else {
    ptx::take_registers<232>();
    TileWriter<Tokens> writer(out_map, staging, warp / 4);
    for_each_tile<Tokens>(problem, plan, [&](TileOrigin origin) {
      typename Operands::Sum sums[Tokens / 2] = {};
      Operands::multiply(ring, warp / 4, blocks, plan, sums);
      header.terms_filled.wait(terms_phase);
      terms_phase ^= 1;
      if (problem.out.dtype == DType::Float16) {
        writer.template write<Float16>(sums, header.terms, origin);
      } else {
        writer.template write<BFloat16>(sums, header.terms, origin);
      }
      if (threadIdx.x % kWarpSize == 0) header.terms_drained.arrive();
    });
    writer.finish();
    ptx::meet_cluster();  // the peer may still signal this block's barriers
  }
}

template <class Operands, int Tokens>
bool launch_if_planned(const Matmul& problem, const MatmulPlan& plan, Queue queue) {
  if constexpr (Operands::kStage.block_scales && Tokens > 128) {
    return false;  // a second set of sums would not fit in registers
  } else {
    if (plan.tokens != Tokens) return false;
    const std::int64_t pairs = smaller<std::int64_t>(tile_count(problem, 2 * kChannels, Tokens),
                                                     hardware(queue.device).multiprocessors / 2);
    launch<sm90_persistent_matmul<Operands, Tokens>>(
        {dim3(2 * pairs), kThreads, shared_bytes(problem, plan), 2}, queue,
        OperandMaps(problem, Operands::kStage, kChannels, Tokens, true),
        swizzled_tile_map(problem.out, problem.m, problem.n, kPassTokens), problem, plan);
    return true;
  }
}

}  // namespace

void run_sm90_persistent(const Matmul& problem, const MatmulPlan& plan, Queue queue) {
  dispatch_product(problem, [&]<class Operands>(Operands) {
    const bool launched = launch_if_planned<Operands, 128>(problem, plan, queue) ||
                          launch_if_planned<Operands, 192>(problem, plan, queue) ||
                          launch_if_planned<Operands, 256>(problem, plan, queue);
    if (!launched) throw std::logic_error("no kernel for " + to_string(problem, plan));
  });
}

}  // namespace narrowbit::cuda
