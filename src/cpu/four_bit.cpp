// To 4 bits and back.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "cpu/backend.hpp"
#include "cpu/kernels/table.hpp"
#include "cpu/parallel.hpp"

namespace narrowbit::cpu {
namespace {

// Calls `body(first, count)` for runs of kLargestBlock values, which are whole blocks of any size.
template <class Body>
void parallel_runs(std::int64_t total, const Body& body) {
  const std::int64_t runs = ceil_div(total, kLargestBlock);
  parallel_for(runs, elementwise_grain(kLargestBlock), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t run = begin; run < end; ++run) {
      body(run * kLargestBlock, smaller(kLargestBlock, total - run * kLargestBlock));
    }
  });
}

}  // namespace

void run(const FourBitQuantization& problem) {
  const Kernels& kernels = active_kernels();
  parallel_runs(problem.count, [&](std::int64_t first, std::int64_t count) {
    kernels.encode_4bit(problem, first, count);
  });
}

void run(const ScaleNesting& problem) {
  // The parts are fixed, so that the sum does not depend on the number of threads.
  const std::int64_t part_size = ceil_div(problem.count, ScaleNesting::kPartialSums);
  const std::int64_t parts = ceil_div(problem.count, part_size);
  parallel_for(parts, elementwise_grain(part_size), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t part = begin; part < end; ++part) {
      double sum = 0;
      const std::int64_t stop = smaller((part + 1) * part_size, problem.count);
      for (std::int64_t i = part * part_size; i < stop; ++i) {
        if (is_finite(problem.scales[i])) sum += problem.scales[i];
      }
      problem.partial_sums[part] = sum;
    }
  });
  const double total = std::accumulate(problem.partial_sums, problem.partial_sums + parts, 0.0);
  const auto offset = static_cast<float>(total / static_cast<double>(problem.count));
  *problem.offset = offset;

  const std::int64_t runs = ceil_div(problem.count, kNestedBlockSize);
  const std::int64_t grain = elementwise_grain(kNestedBlockSize);
  parallel_for(runs, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t run = begin; run < end; ++run) {
      const std::int64_t first = run * kNestedBlockSize;
      const std::int64_t stop = smaller(first + kNestedBlockSize, problem.count);
      std::uint32_t amax_bits = 0;
      for (std::int64_t i = first; i < stop; ++i) {
        amax_bits = larger(amax_bits, magnitude_bits(problem.scales[i] - offset));
      }
      problem.nested_scales[run] = float_from_bits(amax_bits);
      const float reciprocal = reciprocal_or_zero(problem.nested_scales[run]);
      for (std::int64_t i = first; i < stop; ++i) {
        problem.codes[i] = encode_nested((problem.scales[i] - offset) * reciprocal, problem.table);
      }
    }
  });
}

void run(const FourBitDequantization& problem) {
  const Kernels& kernels = active_kernels();
  parallel_runs(problem.count, [&](std::int64_t first, std::int64_t count) {
    alignas(64) float values[kLargestBlock];
    kernels.decode_4bit(problem.values, first, count, values);
    kernels.narrow(values, count, problem.out_dtype,
                   static_cast<std::byte*>(problem.out) + first * element_bytes(problem.out_dtype));
  });
}

void run(const TableFill& problem) { std::copy_n(problem.values.at, problem.count, problem.out); }

}  // namespace narrowbit::cpu
