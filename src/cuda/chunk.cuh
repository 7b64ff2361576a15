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

  // Marks the lines for early eviction, which leaves L2 to what the next kernel reads.
  __device__ static Chunk load_once(const Chunk* source) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < sizeof(words) / 4; i += 4) {
      std::uint32_t* to = chunk.words + i;
      asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(source->words + i));
    }
    return chunk;
  }

  __device__ static Chunk encode(const float (&values)[kSize]) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      if constexpr (std::is_same_v<Format, Float32>) {
        chunk.words[i] = bits_of(values[i]), chunk.words[i + 1] = bits_of(values[i + 1]);
      } else {
        chunk.words[i / 2] = ptx::pack_pair<Format>(values[i], values[i + 1]);
      }
    }
    return chunk;
  }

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

using ChunkValues = float[Chunk<Float32>::kSize];

template <class Format>
__device__ const Chunk<Format>* chunks_of(const void* row) {
  return static_cast<const Chunk<Format>*>(row);
}

// For the small operands, whose dtype is not the kernel's.
__device__ inline void load_chunk(const void* row, DType dtype, int chunk, ChunkValues& values) {
  if (dtype == DType::Float32) {
    const Chunk<Float32> loaded = chunks_of<Float32>(row)[chunk];
    return loaded.decode(values);
  }
  const uint4 words = static_cast<const uint4*>(row)[chunk];
  if (dtype == DType::Float16) {
    Chunk<Float16>{{words.x, words.y, words.z, words.w}}.decode(values);
  } else {
    Chunk<BFloat16>{{words.x, words.y, words.z, words.w}}.decode(values);
  }
}

}  // namespace narrowbit::cuda
