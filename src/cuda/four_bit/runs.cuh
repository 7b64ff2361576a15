// Runs of eight 4-bit codes, which fill a word and share a scale, decoded exactly in fp32.
#pragma once

#include <cstdint>

#include "problems/four_bit.hpp"

namespace narrowbit::cuda {

inline constexpr int kRunLength = 8;

NARROWBIT_INLINE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

// Lanes index such a table freely, which is slow among a kernel's parameters. Ends with a barrier.
__device__ inline const float* share_table(const FourBitTable& table) {
  __shared__ FourBitTable shared;
  if (threadIdx.x < 16) shared.at[threadIdx.x] = table.at[threadIdx.x];
  __syncthreads();
  return shared.at;
}

__device__ inline std::uint32_t swap_half_bytes(std::uint32_t word) {
  return (word & 0x0F0F0F0F) << 4 | (word >> 4 & 0x0F0F0F0F);
}

__device__ inline void decode_run(std::uint32_t word, bool high_first, const float* table,
                                  float zero_point, float scale, float (&values)[kRunLength]) {
  if (high_first) word = swap_half_bytes(word);
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) values[i] = (table[word >> 4 * i & 15] - zero_point) * scale;
}

}  // namespace narrowbit::cuda
