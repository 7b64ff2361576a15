// A tile's fp8 codes in shared memory, channel by channel.
#pragma once

#include "cuda/heads/two_pass.cuh"

namespace narrowbit::cuda {

class TransposedCodes {
 public:
  // Thread c brings channel c's mean and factor. Tokens that are not present get codes of +0.
  template <class Format>
  __device__ TransposedCodes(const TokenTile<Format>& tile, float mean, float factor) {
    float means[kChunkChannels], factors[kChunkChannels];
    share_channels(mean, tile_scratch(), means);
    share_channels(factor, tile_scratch(), factors);
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kThreadTokens; first += 4) {
      std::uint32_t rows[2][4];  // four channels of a token in each word
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float values[kChunkChannels];
        tile.read(first + i, values);
#pragma unroll
        for (int c = 0; c < kChunkChannels; ++c) values[c] = (values[c] - means[c]) * factors[c];
#pragma unroll
        for (int half = 0; half < 2; ++half)
          rows[half][i] = tile.has(first + i) ? ptx::pack_codes(Fp8{}, values + 4 * half) : 0;
      }
#pragma unroll
      for (int c = 0; c < kChunkChannels; ++c) {
        const std::uint32_t(&words)[4] = rows[c / 4];
        const unsigned pair = c % 4 / 2 == 0 ? 0x5140 : 0x7362;
        const std::uint32_t column =
            __byte_perm(__byte_perm(words[0], words[1], pair),
                        __byte_perm(words[2], words[3], pair), c % 2 == 0 ? 0x5410 : 0x7632);
        word(own_first_channel() + c, own_first_token() + first) = factors[c] == 0 ? 0 : column;
      }
    }
    __syncthreads();
  }

  // The codes of four tokens. The skew spreads readers and writers over the banks.
  __device__ std::uint32_t& word(unsigned channel, unsigned first_token) const {
    return reinterpret_cast<std::uint32_t*>(
        tile_scratch())[channel * 33 + channel / 32 + first_token / 4];
  }
};

}  // namespace narrowbit::cuda
