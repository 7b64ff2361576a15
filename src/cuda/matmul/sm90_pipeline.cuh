// The ring of shared-memory stages between one producer warp and the consumer warpgroups.
// A stage holds 128 values of K for a tile's channels and tokens.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/tensor_map.hpp"
#include "cuda/matmul/tile_choice.hpp"
#include "cuda/ptx/sm90_tma.cuh"

namespace narrowbit::cuda {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kWarpgroupChannels = 64;
inline constexpr int kStageDepth = 128;

struct OperandMaps {
  CUtensorMap weights;
  CUtensorMap tokens;
  int token_rows;  // of one load

  // TMA zero-fills a row more slowly than it reads one, so with few tokens only those are loaded.
  // The tile's other rows hold leftovers, which reach only sums that are never written.
  OperandMaps(const Matmul& problem, int channels, int tile_tokens, bool paired) {
    const std::int64_t rows = smaller<std::int64_t>(problem.m, tile_tokens);
    token_rows = paired ? round_up(ceil_div(rows, 2), 8) : rows;  // the swizzle repeats after 8
    weights = swizzled_tile_map(problem.weight, problem.n, problem.k, channels);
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
  ptx::Barrier filled[kSm90MaxStages];
  ptx::Barrier drained[kSm90MaxStages];
  ptx::Barrier terms_filled;
  ptx::Barrier terms_drained;
};

// The same in every lane, and known to the compiler to be so.
__device__ inline int warp_index() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0); }

// One thread's place in the ring. With `Paired`, two blocks of a cluster each load half of the
// tokens for both, so a stage is free only when both have read it.
template <class Operands, int Channels, int Tokens, bool Paired>
class Pipeline {
 public:
  static constexpr int kTokens = Tokens;
  static constexpr int kConsumerWarps = Channels / kWarpgroupChannels * 4;
  static constexpr int kTileBytes = (Channels + Tokens * Operands::kTokenBytes) * kStageDepth;
  static constexpr int kStageBytes =
      sm90_stage_bytes(Channels, Tokens, Operands::kTokenBytes, Operands::kBlockScales);
  static_assert(sizeof(Header<Channels, Tokens>) <= kSm90HeaderBytes);
  static_assert(!Operands::kBlockScales || (Channels + Tokens) * 4 <= kSm90BlockScaleBytes);

  __device__ Pipeline(Header<Channels, Tokens>& header, char* ring, int stages)
      : header_(header), ring_(ring), stages_(stages) {}

  // By one thread, before a barrier over all that use the ring.
  __device__ void init_barriers() {
    for (int i = 0; i < stages_; ++i) {
      header_.filled[i].init(1 + (Operands::kBlockScales ? kWarpSize : 0));
      header_.drained[i].init(kConsumerWarps * (Paired ? 2 : 1));
    }
    header_.terms_filled.init(kWarpSize);
    header_.terms_drained.init(kConsumerWarps);
    ptx::Barrier::publish();
  }

  __device__ char* weights() const { return ring_ + stage_ * kStageBytes; }
  // 16-bit tokens come as two tiles of 64 values.
  __device__ char* tokens(int half = 0) const {
    return weights() + (Channels + half * Tokens) * kStageDepth;
  }
  __device__ float* channel_scales() const {
    return reinterpret_cast<float*>(weights() + kTileBytes);
  }
  __device__ float* token_scales() const { return channel_scales() + Channels; }

  // By the whole producer warp.
  __device__ void fill(const Matmul& problem, const OperandMaps& maps, TileOrigin origin, int block,
                       int pair_rank = 0) {
    ptx::Barrier& filled = header_.filled[stage_];
    header_.drained[stage_].wait(phase_ ^ 1);
    const int lane = threadIdx.x % kWarpSize;
    if (lane == 0) {
      const int token_rows = maps.token_rows * (Paired ? 2 : 1);
      filled.arrive_expecting((Channels + token_rows * Operands::kTokenBytes) * kStageDepth);
      if (problem.m <= Tokens) {
        ptx::stream_tile(weights(), maps.weights, origin.channel, block * kStageDepth, filled);
      } else {
        ptx::load_tile(weights(), maps.weights, origin.channel, block * kStageDepth, filled);
      }
#pragma unroll
      for (int half = 0; half < Operands::kTokenBytes; ++half) {
        const int column = block * kStageDepth + half * kStageDepth / 2;
        if constexpr (Paired) {
          const int row = pair_rank * maps.token_rows;
          ptx::load_tile_for_pair(tokens(half) + row * kStageDepth, maps.tokens, origin.token + row,
                                  column, filled);
        } else {
          ptx::load_tile(tokens(half), maps.tokens, origin.token, column, filled);
        }
      }
    }
    if constexpr (Operands::kBlockScales) {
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
    if (++stage_ == stages_) stage_ = 0, phase_ ^= 1;
    return left;
  }

  // By each consumer warp.
  __device__ void release(int stage) {
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (Paired) {
      if (lane < 2) header_.drained[stage].arrive_at_peer(lane);
    } else {
      if (lane == 0) header_.drained[stage].arrive();
    }
  }

 private:
  Header<Channels, Tokens>& header_;
  char* ring_;
  int stages_;
  int stage_ = 0;
  int phase_ = 0;
};

}  // namespace narrowbit::cuda
