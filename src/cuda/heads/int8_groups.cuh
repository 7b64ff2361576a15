// A tile's int8 codes, with one scale for each run of tokens.
#pragma once

#include "cuda/heads/token_tile.cuh"
#include "formats/coding.hpp"

namespace narrowbit::cuda {

// The largest magnitude of adjust(value, c) in this thread's run of `group` tokens. NaN sticks.
template <class Format, class Adjust>
__device__ float group_amax(const TokenTile<Format>& tile, int group, Adjust adjust) {
  __shared__ std::uint32_t lane_maxima[kTokenLanes];
  float amax = 0;
#pragma unroll
  for (int token = 0; token < kThreadTokens; ++token) {
    if (!tile.has(token)) continue;
    float values[kChunkChannels];
    tile.read(token, values);
#pragma unroll
    for (int c = 0; c < kChunkChannels; ++c)
      amax = ptx::max_keeping_nan(amax, fabsf(adjust(values[c], c)));
  }
  std::uint32_t bits = magnitude_bits(amax);
  for (int distance = channel_lanes() / 2; distance > 0; distance /= 2)
    bits = larger(bits, __shfl_xor_sync(kWholeWarp, bits, distance));
  if (own_first_channel() == 0) lane_maxima[token_lane()] = bits;
  __syncthreads();
  const int lanes = group / kThreadTokens;
  for (int i = 0; i < lanes; ++i) bits = larger(bits, lane_maxima[(token_lane() & -lanes) + i]);
  return float_from_bits(bits);
}

// A token that is not present gets codes of 0.
template <class Format, class Adjust>
__device__ uint2 int8_codes(const TokenTile<Format>& tile, int token, float factor, Adjust adjust) {
  if (!tile.has(token)) return {};
  float values[kChunkChannels];
  tile.read(token, values);
#pragma unroll
  for (int c = 0; c < kChunkChannels; ++c) values[c] = adjust(values[c], c) * factor;
  return {ptx::pack_codes(Int8{}, values), ptx::pack_codes(Int8{}, values + 4)};
}

}  // namespace narrowbit::cuda
