// To 4 bits and back.
#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"

namespace narrowbit::cpu {

void run(const FourBitQuantization& problem) {
  const std::int64_t size = std::int64_t{1} << problem.block_shift;
  const auto at = [&](std::int64_t i) {
    return i < problem.count ? load_float(problem.input, problem.input_dtype, i) : 0.0F;
  };
  dispatch_four_bit(problem.format, [&](auto format) {
    parallel_for(
        ceil_div(problem.count, size), elementwise_grain(size),
        [&](std::int64_t begin, std::int64_t end) {
          for (std::int64_t block = begin; block < end; ++block) {
            const std::int64_t stop = smaller((block + 1) * size, problem.count);
            std::uint32_t amax = 0;
            for (std::int64_t i = block * size; i < stop; ++i)
              amax = larger(amax, magnitude_bits(at(i)));
            const float scale = format.scale(float_from_bits(amax), problem.scale_dtype);
            store_float(problem.scales, problem.scale_dtype, block, scale);
            const float operand = format.operand(scale);
            for (std::int64_t i = block * size; i < stop; i += 2) {
              const unsigned first = format.encode(at(i), operand, problem.thresholds.at);
              const unsigned second = format.encode(at(i + 1), operand, problem.thresholds.at);
              problem.codes[i / 2] = format.kHighFirst ? first << 4 | second : second << 4 | first;
            }
          }
        });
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
  parallel_for(problem.count, elementwise_grain(1), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      store_float(problem.out, problem.out_dtype, i, problem.values.value(i));
    }
  });
}

void run(const TableFill& problem) { std::copy_n(problem.values.at, problem.count, problem.out); }

}  // namespace narrowbit::cpu
