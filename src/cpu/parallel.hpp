// The only way in which the back end uses threads.
#pragma once

#include <cstdint>

#include "formats/arithmetic.hpp"

namespace narrowbit::cpu {

using RangeFunction = void (*)(const void* closure, std::int64_t begin, std::int64_t end);

void run_ranges(std::int64_t count, std::int64_t grain, RangeFunction function,
                const void* closure);

// Calls `body(begin, end)` on ranges that partition [0, count). `grain` items are the least that is
// worth handing to another thread. What `body` throws is thrown again on the calling thread.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) {
  const RangeFunction call = [](const void* closure, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Body*>(closure))(begin, end);
  };
  run_ranges(count, grain, call, &body);
}

// The grain of an elementwise pass over items of this many elements.
inline std::int64_t elementwise_grain(std::int64_t item_elements) {
  // About 5 us of work, a few times the cost of starting a parallel region.
  constexpr std::int64_t kElements = 16384;
  return ceil_div(kElements, larger<std::int64_t>(item_elements, 1));
}

}  // namespace narrowbit::cpu
