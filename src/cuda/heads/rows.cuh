// One token of one head, moved eight channels at a time, at any alignment.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/chunk.cuh"
#include "problems/heads.hpp"

namespace narrowbit::cuda {

inline constexpr int kChunkChannels = 8;

// Whether each run of eight channels is whole, contiguous and aligned for a vector access.
NARROWBIT_INLINE bool moves_in_chunks(const HeadTensor& tensor, int channels, int element_bytes) {
  const std::int64_t strides = tensor.batch_stride | tensor.head_stride | tensor.token_stride;
  const std::uintptr_t bits =
      reinterpret_cast<std::uintptr_t>(tensor.data) | strides * element_bytes;
  return tensor.channel_stride == 1 && channels % kChunkChannels == 0 &&
         bits % smaller(kChunkChannels * element_bytes, 16) == 0;
}

// Reads the first `count` elements, and leaves 0 in the others.
template <class Format>
__device__ Chunk<Format> gather_chunk(const typename Format::Storage* source, std::int64_t stride,
                                      int count) {
  Chunk<Format> chunk{};
#pragma unroll
  for (int i = 0; i < kChunkChannels; ++i) {
    if (i >= count) continue;
    if constexpr (std::is_same_v<Format, Float32>) {
      chunk.words[i] = bits_of(source[i * stride]);
    } else {
      chunk.words[i / 2] |= std::uint32_t{source[i * stride]} << i % 2 * 16;
    }
  }
  return chunk;
}

// Writes the first `count` of the elements that `words` holds.
template <class Element, int Words>
__device__ void scatter_chunk(const std::uint32_t (&words)[Words], Element* target,
                              std::int64_t stride, int count) {
  constexpr int kPerWord = 4 / sizeof(Element);
#pragma unroll
  for (int i = 0; i < Words * kPerWord; ++i) {
    if (i >= count) continue;
    if constexpr (std::is_same_v<Element, float>) {
      target[i * stride] = float_from_bits(words[i]);
    } else {
      target[i * stride] = words[i / kPerWord] >> i % kPerWord * (32 / kPerWord);
    }
  }
}

}  // namespace narrowbit::cuda
