// Quantizers whose scale several rows share, and the way back to floats.
#include <cstdint>
#include <mutex>

#include "cpu/backend.hpp"
#include "cpu/kernels/table.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"
#include "cpu/strided.hpp"
#include "narrowbit/quantized_matrix.hpp"

namespace narrowbit::cpu {

void run(const BlockQuantization& problem) {
  const Kernels& kernels = active_kernels();
  const std::int64_t blocks_across = ceil_div(problem.columns, kBlockSize);
  const std::int64_t blocks = ceil_div(problem.rows, kBlockSize) * blocks_across;
  const std::int64_t grain = elementwise_grain(kBlockSize * kBlockSize);
  parallel_for(blocks, grain, [&](std::int64_t begin, std::int64_t end) {
    Runs input(problem.input, kBlockSize);
    Runs codes(problem.codes, kBlockSize);
    const Scratch<float> values(kBlockSize * kBlockSize);
    for (std::int64_t block = begin; block < end; ++block) {
      const std::int64_t top = block / blocks_across * kBlockSize;
      const std::int64_t left = block % blocks_across * kBlockSize;
      const std::int64_t rows = smaller(kBlockSize, problem.rows - top);
      const std::int64_t columns = smaller(kBlockSize, problem.columns - left);

      std::uint32_t amax_bits = 0;
      for (std::int64_t row = 0; row < rows; ++row) {
        const void* source = input.read(problem.input.offset(top + row, left), columns);
        amax_bits = larger(amax_bits, kernels.smooth(source, problem.input.dtype, nullptr, columns,
                                                     values.data() + row * kBlockSize));
      }
      const Coding coding = symmetric_coding(float_from_bits(amax_bits), problem.formula);
      for (std::int64_t row = 0; row < rows; ++row) {
        codes.write<std::uint8_t>(
            problem.codes.offset(top + row, left), columns, [&](std::uint8_t* out) {
              kernels.encode(values.data() + row * kBlockSize, columns, coding, problem.codes.dtype,
                             /*truncates=*/false, out);
            });
      }
      const std::int64_t slot = problem.scales.offset(top / kBlockSize, left / kBlockSize);
      static_cast<float*>(problem.scales.data)[slot] = coding.scale;
    }
  });
}

void run(const TensorScale& problem) {
  const Kernels& kernels = active_kernels();
  std::mutex mutex;
  std::uint32_t amax_bits = 0;
  const std::int64_t grain = elementwise_grain(problem.columns);
  parallel_for(problem.rows, grain, [&](std::int64_t begin, std::int64_t end) {
    Runs input(problem.input, kRunLength);
    const Scratch<float> values(kRunLength);
    std::uint32_t own_bits = 0;
    for (std::int64_t row = begin; row < end; ++row) {
      for_each_run(problem.columns, kRunLength, [&](std::int64_t column, std::int64_t count) {
        const void* source = input.read(problem.input.offset(row, column), count);
        own_bits = larger(
            own_bits, kernels.smooth(source, problem.input.dtype, nullptr, count, values.data()));
      });
    }
    const std::lock_guard lock(mutex);
    amax_bits = larger(amax_bits, own_bits);
  });
  *problem.scale = symmetric_coding(float_from_bits(amax_bits), problem.formula).scale;
}

void run(const Dequantization& problem) {
  const Kernels& kernels = active_kernels();
  const std::int64_t length = problem.scales.block_stride != 0 ? kBlockSize : kRunLength;
  const std::int64_t grain = elementwise_grain(problem.columns);
  parallel_for(problem.rows, grain, [&](std::int64_t begin, std::int64_t end) {
    Runs codes(problem.codes, length);
    Runs out(problem.out, length);
    const Scratch<float> values(length);
    for (std::int64_t row = begin; row < end; ++row) {
      const auto zero_point = static_cast<float>(problem.zero_points.at(row));
      for_each_run(problem.columns, length, [&](std::int64_t column, std::int64_t count) {
        kernels.decode(codes.read(problem.codes.offset(row, column), count), problem.codes.dtype,
                       count, zero_point, problem.scales.at(row, column >> kBlockShift),
                       values.data());
        out.write(problem.out.offset(row, column), count,
                  [&](void* run) { kernels.narrow(values.data(), count, problem.out.dtype, run); });
      });
    }
  });
}

}  // namespace narrowbit::cpu
