// Work that needs statistics of all of a head's tokens, in one launch that reads memory once.
//
// Block i measures tile i, and then rewrites a tile some way behind it, which is still in L2. So it
// waits only for blocks that started before it.
#pragma once

#include "cuda/heads/token_tile.cuh"
#include "cuda/heads/totals.hpp"
#include "problems/attention.hpp"

namespace narrowbit::cuda {

struct TwoPasses {
  // Beyond one head, the lag leaves the head's last tiles time to be measured.
  TwoPasses(std::int64_t all_tiles, std::int64_t head_tiles)
      : tiles(all_tiles),
        lag(smaller(all_tiles, head_tiles + 128)),
        blocks(checked_grid(all_tiles + lag)) {}

  template <class Measure, class Rewrite>
  __device__ void run(Measure measure, Rewrite rewrite) const {
    admit_next_kernel();
    await_previous_kernel();
    if (blockIdx.x < tiles) measure(blockIdx.x);
    if (blockIdx.x >= lag) rewrite(blockIdx.x - lag);
  }

  unsigned tiles;
  unsigned lag;
  unsigned blocks;
};

// Room for any of the functions here, and for TransposedCodes.
inline int tile_scratch_bytes(int channels) { return tile_width(channels) * 34 * 4; }

__device__ inline float* tile_scratch() {
  extern __shared__ __align__(16) float tile_scratch_memory[];
  return tile_scratch_memory;
}

// Floats as integers of the same order, with 0 below them all and a positive NaN above.
__device__ inline std::uint32_t ordered(float value) {
  const std::uint32_t bits = bits_of(value);
  return bits ^ (bits >> 31 != 0 ? 0xFFFFFFFF : 0x80000000);
}

__device__ inline float from_ordered(std::uint32_t key) {
  return float_from_bits(key ^ (key >> 31 != 0 ? 0x80000000 : 0xFFFFFFFF));
}

// Thread c gets the result for channel c. The order is fixed.
template <class Combine>
__device__ float combine_lanes(const float (&own)[kChunkChannels], Combine combine) {
  const int width = channel_lanes() * kChunkChannels;
  __syncthreads();
  reinterpret_cast<Chunk<Float32>*>(tile_scratch())[threadIdx.x] = Chunk<Float32>::encode(own);
  __syncthreads();
  const float* column = tile_scratch() + (threadIdx.x & (width - 1));
  float result = column[0];
  if (threadIdx.x < width) {
#pragma unroll
    for (int lane = 1; lane < kTokenLanes; ++lane) result = combine(result, column[lane * width]);
  }
  return result;
}

template <class Format>
__device__ void add_sums(const TokenTile<Format>& tile, int channels, ChannelTotals* totals) {
  const auto add = [](float a, float b) { return a + b; };
  float sums[kChunkChannels] = {};
  tile.fold_tokens(sums, add);
  const float sum = combine_lanes(sums, add);
  if (threadIdx.x < channels) atomicAdd(&totals[threadIdx.x].sum, double{sum});
}

// Raises `field` of each channel's totals to the largest view(value).
template <class Format, class View>
__device__ void raise_maxima(const TokenTile<Format>& tile, int channels, ChannelTotals* totals,
                             std::uint32_t ChannelTotals::*field, View view) {
  float maxima[kChunkChannels];
#pragma unroll
  for (float& maximum : maxima) maximum = minus_infinity();
  tile.fold_tokens(maxima, [&](float a, float b) { return ptx::max_keeping_nan(a, view(b)); });
  const float maximum =
      combine_lanes(maxima, [](float a, float b) { return ptx::max_keeping_nan(a, b); });
  if (threadIdx.x < channels) atomicMax(&(totals[threadIdx.x].*field), ordered(maximum));
}

__device__ inline void finish_measuring(HeadProgress& progress) {
  __syncthreads();
  if (threadIdx.x == 0) ptx::increment_releasing(&progress.measured_tiles);
}

// Waits for the head's tiles, and gives thread c the totals of channel c.
__device__ inline ChannelTotals await_totals(const HeadProgress& progress, unsigned tiles,
                                             const ChannelTotals* totals, int channels) {
  if (threadIdx.x == 0) {
    while (ptx::load_acquiring(&progress.measured_tiles) < tiles) __nanosleep(100);
  }
  __syncthreads();
  if (threadIdx.x >= channels) return {};
  const uint4 words = __ldcg(reinterpret_cast<const uint4*>(totals + threadIdx.x));
  return {__hiloint2double(words.y, words.x), words.z, words.w};
}

}  // namespace narrowbit::cuda
