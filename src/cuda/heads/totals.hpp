// What the first pass over a head leaves for the second. All of it starts as zero bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/backend.hpp"

namespace narrowbit::cuda {

struct alignas(16) ChannelTotals {
  // Tiles add their fp32 sums in any order. In double that is nearly always exact, so runs agree.
  double sum;
  std::uint32_t high;  // in the form of `ordered`
  std::uint32_t negated_low;
};

struct alignas(16) HeadProgress {
  std::uint32_t measured_tiles;
  std::uint32_t counted_tokens;
};

// `bytes` is a multiple of 16. A kernel, unlike a memset, lets the next one start early.
void clear(void* memory, std::size_t bytes, Queue queue);

}  // namespace narrowbit::cuda
