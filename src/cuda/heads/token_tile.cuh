// 128 tokens of one head, held in the registers of a block. Each thread has eight neighbouring
// channels of eight neighbouring tokens.
#pragma once

#include <bit>
#include <cstdint>

#include "cuda/heads/rows.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/load.cuh"
#include "narrowbit/attention.hpp"

namespace narrowbit::cuda {

inline constexpr int kTileTokens = 128;
inline constexpr int kThreadTokens = 8;
inline constexpr int kTokenLanes = kTileTokens / kThreadTokens;
inline constexpr int kMaxTileThreads = kTokenLanes * kMaxHeadSize / kChunkChannels;
template <class Format>
inline constexpr int kResidentTiles = std::is_same_v<Format, Float32> ? 1 : 2;

// A block is a power of two of channel lanes wide, which covers at least 32 channels.
inline int tile_width(int channels) { return std::bit_ceil<unsigned>(larger(channels, 32)); }
inline int tile_threads(int channels) {
  return tile_width(channels) / kChunkChannels * kTokenLanes;
}

__device__ inline int channel_lanes() { return blockDim.x / kTokenLanes; }
__device__ inline int own_first_channel() {
  return (threadIdx.x & (channel_lanes() - 1)) * kChunkChannels;
}
__device__ inline int token_lane() { return threadIdx.x >> (__ffs(channel_lanes()) - 1); }
__device__ inline int own_first_token() { return token_lane() * kThreadTokens; }

// One bit for each of this thread's tokens that lies among the first `tokens` of the tile.
__device__ inline unsigned tokens_before(std::int64_t tokens) {
  return (1U << clamped<std::int64_t>(tokens - own_first_token(), 0, kThreadTokens)) - 1;
}

// Numbers the tiles of a tensor, head after head.
struct TileOrder {
  struct Place {
    std::int64_t batch;
    std::int64_t head;
    std::int64_t first_token;
  };

  TileOrder(const HeadShape& shape, std::int64_t tokens)
      : tiles(shape.batch * shape.heads * ceil_div(tokens, kTileTokens)),
        head_tiles(ceil_div(tokens, kTileTokens)),
        heads(shape.heads) {}

  __device__ Place place(unsigned tile) const {
    const unsigned head = tile / head_tiles;
    return {head / heads, head % heads, std::int64_t{tile % head_tiles} * kTileTokens};
  }

  std::int64_t tiles;
  unsigned head_tiles;
  unsigned heads;
};

enum class Reading { Again, Last };

template <class Format>
class TokenTile {
 public:
  using Values = float[kChunkChannels];

  // `first` is the offset of the tile. Tokens that are not `present`, and channels past the last,
  // read as 0.
  __device__ TokenTile(const HeadTensor& tensor, std::int64_t first, int channels, unsigned present,
                       Reading reading)
      : present_(present) {
    using Storage = typename Format::Storage;
    const int count = channels - own_first_channel();
    const Storage* source = static_cast<const Storage*>(tensor.data) + first +
                            tensor.offset(0, 0, own_first_token(), own_first_channel());
    if (moves_in_chunks(tensor, channels, sizeof(Storage))) {
#pragma unroll
      for (int token = 0; token < kThreadTokens; ++token, source += tensor.token_stride) {
        const auto* chunk = reinterpret_cast<const Chunk<Format>*>(source);
        chunks_[token] = {};
        if (has(token) && count > 0)
          chunks_[token] = reading == Reading::Last ? Chunk<Format>::load_once(chunk) : *chunk;
      }
    } else {
#pragma unroll
      for (int token = 0; token < kThreadTokens; ++token, source += tensor.token_stride)
        chunks_[token] =
            gather_chunk<Format>(source, tensor.channel_stride, has(token) ? count : 0);
    }
  }

  __device__ bool has(int token) const { return (present_ >> token & 1) != 0; }

  // Decodes anew at each call: keeping the floats would halve the occupancy.
  __device__ void read(int token, Values& values) const {
    Chunk<Format> chunk = chunks_[token];
#pragma unroll
    for (std::uint32_t& word : chunk.words) word = ptx::kept(word);
    chunk.decode(values);
  }

  // Sets results[c] = fold(results[c], value) for each present token.
  template <class Fold>
  __device__ void fold_tokens(Values& results, Fold fold) const {
#pragma unroll
    for (int token = 0; token < kThreadTokens; ++token) {
      if (!has(token)) continue;
      Values values;
      read(token, values);
#pragma unroll
      for (int c = 0; c < kChunkChannels; ++c) results[c] = fold(results[c], values[c]);
    }
  }

 private:
  Chunk<Format> chunks_[kThreadTokens];
  unsigned present_;
};

// Gives each thread its own eight of the values that thread c holds for channel c.
__device__ inline void share_channels(float value, float* scratch, float (&own)[kChunkChannels]) {
  __syncthreads();
  scratch[threadIdx.x] = value;
  __syncthreads();
  const auto chunk = *reinterpret_cast<const Chunk<Float32>*>(scratch + own_first_channel());
  chunk.decode(own);
}

}  // namespace narrowbit::cuda
