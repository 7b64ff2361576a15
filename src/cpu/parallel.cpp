#include "cpu/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <exception>

#include "narrowbit/runtime.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace narrowbit {

int cpu_threads() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

namespace cpu {

void run_ranges(std::int64_t count, std::int64_t grain, RangeFunction function,
                const void* closure) {
  if (count <= 0) return;
  const std::int64_t threads = count < 2 * grain ? 1 : cpu_threads();
  if (threads == 1) {
    function(closure, 0, count);
    return;
  }

  std::atomic<std::int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  // Always the whole team: libgomp ends the threads that a smaller team leaves out, and the next
  // full region would pay to start them again.
#ifdef _OPENMP
#pragma omp parallel
#endif
  try {
    std::int64_t begin = next.load();
    while (begin < count) {
      // Ranges shrink towards the end, so threads finish together even if one was held up.
      const std::int64_t size = std::max(grain, (count - begin) / (2 * threads));
      const std::int64_t end = std::min(count, begin + size);
      if (next.compare_exchange_weak(begin, end)) {
        function(closure, begin, end);
        begin = next.load();
      }
    }
  } catch (...) {
    if (!failed.exchange(true)) failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace cpu
}  // namespace narrowbit
