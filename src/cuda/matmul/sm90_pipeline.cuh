// The ring of shared-memory stages between one producer warp and the consumer warpgroups.
// A stage holds 128 values of K for a tile's channels and tokens.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/plan.hpp"
#include "cuda/matmul/tensor_map.hpp"
#include "cuda/ptx/sm90_tma.cuh"
#include "cuda/ptx/sm90_wgmma.cuh"

namespace narrowbit::cuda {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kWarpgroupChannels = 64;

struct OperandMaps {
  CUtensorMap weights;
  CUtensorMap tokens;
  int token_rows;        // of one load
  bool streams_weights;  // no later band reads them, so L2 may drop them first

  // TMA zero-fills a row more slowly than it reads one, so with few tokens only those are loaded.
  // The tile's other rows hold leftovers, which reach only sums that are never written.
  OperandMaps(const Matmul& problem, const MatmulPlan& plan, bool interleaved = false) {
    const bool paired = plan.kernel == MatmulKernel::Sm90Persistent;
    const std::int64_t rows = smaller<std::int64_t>(problem.m, plan.tokens);
    token_rows = paired ? round_up(ceil_div(rows, 2), 8) : rows;  // the swizzle repeats after 8
    // For weights that several tiles share, that pays only in a gated product.
    streams_weights = ceil_div(problem.m, plan.tokens) <= (interleaved ? plan.band_tiles : 1);
    const StageShape stage = stage_shape(problem);
    const std::int64_t row_bytes = problem.k * stage.weight_bytes / kStageDepth;
    weights = interleaved
                  ? interleaved_tile_map(problem.weight, problem.n, row_bytes, plan.channels)
                  : swizzled_tile_map(problem.weight, problem.n, row_bytes, plan.channels,
                                      stage.weight_bytes);
    tokens = swizzled_tile_map(problem.a, problem.m, problem.k, token_rows);
  }

  __device__ void prefetch() const { ptx::prefetch_map(weights), ptx::prefetch_map(tokens); }
};

// For the same reason a last tile is moved back to end with the tokens. The rows that it then
// shares with its neighbour are written twice, with the same bits.
template <int Tokens>
__device__ TileOrigin within_tokens(const Matmul& problem, TileOrigin origin) {
  return {larger<std::int64_t>(smaller(origin.token, problem.m - Tokens), 0), origin.channel};
}

template <int Channels, int Tokens>
struct Header {
  EpilogueTerms<Channels, Tokens> terms;
  TileOrigin origin;  // of the terms
  ptx::Barrier filled[kSm90MaxStages];
  ptx::Barrier drained[kSm90MaxStages];
  ptx::Barrier terms_filled;
  ptx::Barrier terms_drained;
};

// Where a consumer's work begins, for the products that need more than their stages.
struct ConsumerStart {
  char* tables;
  int consumers;
  int tile_channel;
  int warp_row;
  int block;
};

// One thread's place in the ring. With `Paired`, two blocks of a cluster each load half of the
// tokens for both, so a stage is free only when both have read it.
template <class Operands, int Channels, int Tokens, bool Paired>
class Pipeline {
 public:
  static constexpr int kTokens = Tokens;
  static constexpr int kConsumerWarps = Channels / kWarpgroupChannels * 4;
  static constexpr StageShape kStage = Operands::kStage;
  static constexpr int kStageBytes = kStage.bytes(Channels, Tokens);
  static_assert(sizeof(Header<Channels, Tokens>) <= kSm90HeaderBytes);

  // The ring is `stages` of those that start at `memory`, from `first_stage` on.
  __device__ Pipeline(Header<Channels, Tokens>& header, char* memory, int stages,
                      int first_stage = 0)
      : header_(header),
        ring_(memory),
        first_stage_(first_stage),
        end_stage_(first_stage + stages) {}

  // By one thread, before a barrier over all that use the ring.
  __device__ void init_barriers() {
    for (int i = first_stage_; i < end_stage_; ++i) {
      header_.filled[i].init(1 + (kStage.block_scales ? kWarpSize : 0));
      header_.drained[i].init(kConsumerWarps *
                              ((Paired ? 2 : 1) + (frees_scales(i) ? kWarpSize : 0)));
    }
    if constexpr (Paired) {
      header_.terms_filled.init(kWarpSize);
      header_.terms_drained.init(kConsumerWarps * kWarpSize);
    }
    ptx::Barrier::publish();
  }

  __device__ char* weights() const { return ring_ + stage_ * kStageBytes; }
  __device__ char* tokens(int tile = 0) const {
    return weights() + Channels * kStage.weight_bytes + tile * Tokens * kSwizzleBytes;
  }
  __device__ float* channel_scales() const {
    return reinterpret_cast<float*>(tokens(kStage.token_tiles)) + phase_ * (Channels + Tokens);
  }
  __device__ float* token_scales() const { return channel_scales() + Channels; }

  // By the whole producer warp.
  template <bool Interleaved = false>
  __device__ void fill(const Matmul& problem, const OperandMaps& maps, TileOrigin origin, int block,
                       int pair_rank = 0) {
    ptx::Barrier& filled = header_.filled[stage_];
    header_.drained[stage_].wait(phase_ ^ 1);
    const int lane = threadIdx.x % kWarpSize;
    if (lane == 0) {
      const int token_rows = maps.token_rows * (Paired ? 2 : 1);
      filled.arrive_expecting(Channels * kStage.weight_bytes +
                              token_rows * kStage.token_tiles * kSwizzleBytes);
      if constexpr (Interleaved) {
        ptx::load_interleaved_tile(weights(), maps.weights, origin.channel,
                                   block * kStage.weight_bytes, filled, maps.streams_weights);
      } else {
        ptx::load_tile(weights(), maps.weights, origin.channel, block * kStage.weight_bytes, filled,
                       maps.streams_weights);
      }
#pragma unroll
      for (int tile = 0; tile < kStage.token_tiles; ++tile) {
        const int column = block * kStageDepth + tile * kStageDepth / kStage.token_tiles;
        if constexpr (Paired) {
          const int row = pair_rank * maps.token_rows;
          ptx::load_tile_for_pair(tokens(tile) + row * kSwizzleBytes, maps.tokens,
                                  origin.token + row, column, filled);
        } else {
          ptx::load_tile(tokens(tile), maps.tokens, origin.token, column, filled);
        }
      }
    }
    if constexpr (kStage.block_scales) {
#pragma unroll
      for (int i = lane; i < Channels; i += kWarpSize) {
        const std::int64_t row = smaller(origin.channel + i, problem.n - 1);
        ptx::copy_float(channel_scales() + i, problem.weight_scales.address(row, block));
      }
#pragma unroll
      for (int i = lane; i < Tokens; i += kWarpSize) {
        const std::int64_t row = smaller(origin.token + i, problem.m - 1);
        ptx::copy_float(token_scales() + i, problem.a_scales.address(row, block));
      }
      filled.arrive_after_copies();
    }
    __syncwarp();
    advance();
  }

  __device__ void await_filled() { header_.filled[stage_].wait(phase_); }

  // Returns the stage that is left behind, to release once its MMAs are done.
  __device__ int advance() {
    const int left = stage_;
    if (++stage_ == end_stage_) stage_ = first_stage_, phase_ ^= 1;
    return left;
  }

  // By each consumer warp.
  __device__ void release(int stage) {
    const int lane = threadIdx.x % kWarpSize;
    if (frees_scales(stage)) header_.drained[stage].arrive();
    if constexpr (Paired) {
      if (lane < 2) header_.drained[stage].arrive_at_peer(lane);
    } else {
      if (lane == 0) header_.drained[stage].arrive();
    }
  }

 private:
  // Each lane reads block scales by itself, and so has to release them. Doing that at every stage
  // costs a tenth of the speed, so a stage has two sets, and they are released once in a lap.
  __device__ bool frees_scales(int stage) const {
    return kStage.block_scales && stage == end_stage_ - 1;
  }

  Header<Channels, Tokens>& header_;
  char* ring_;
  int first_stage_;
  int end_stage_;
  int stage_ = first_stage_;
  int phase_ = 0;
};

}  // namespace narrowbit::cuda
