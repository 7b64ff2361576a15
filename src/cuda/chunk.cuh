// Eight neighbouring floats of any format, moved 16 bytes at a time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/convert.cuh"

namespace narrowbit::cuda {

template <class Format>
struct alignas(16) Chunk {
  static constexpr int kSize = 8;
  std::uint32_t words[kSize * sizeof(typename Format::Storage) / 4];

  __device__ void decode(float (&values)[kSize]) const {
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      if constexpr (std::is_same_v<Format, Float32>) {
        values[i] = float_from_bits(words[i]), values[i + 1] = float_from_bits(words[i + 1]);
      } else {
        const float2 pair = ptx::unpack_pair<Format>(words[i / 2]);
        values[i] = pair.x, values[i + 1] = pair.y;
      }
    }
  }
};

}  // namespace narrowbit::cuda
