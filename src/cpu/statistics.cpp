// The reductions of narrowbit/statistics.hpp. No result depends on the number of threads.
#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/kernels/table.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"
#include "cpu/strided.hpp"

namespace narrowbit::cpu {

// Threads own strips of columns, so there is nothing to merge.
void run(const ColumnAmax& problem) {
  constexpr std::int64_t kStrip = 256;  // several cache lines of each row
  const Kernels& kernels = active_kernels();
  const std::int64_t strips = ceil_div(problem.columns, kStrip);
  const std::int64_t grain = elementwise_grain(problem.rows * kStrip);
  parallel_for(strips, grain, [&](std::int64_t begin, std::int64_t end) {
    Runs input(problem.input, kRunLength);
    const Scratch<float> amax(kRunLength);
    const std::int64_t columns = smaller(end * kStrip, problem.columns) - begin * kStrip;
    for_each_run(columns, kRunLength, [&](std::int64_t first, std::int64_t count) {
      const std::int64_t column = begin * kStrip + first;
      std::copy_n(problem.amax + column, count, amax.data());
      for (std::int64_t row = 0; row < problem.rows; ++row) {
        kernels.raise_amax(input.read(problem.input.offset(row, column), count),
                           problem.input.dtype, count, amax.data());
      }
      std::copy_n(amax.data(), count, problem.amax + column);
    });
  });
}

// Bands of rows that depend only on the shape are summed apart, and then added in order.
void run(const SquaredError& problem) {
  const Kernels& kernels = active_kernels();
  const std::int64_t band_rows = elementwise_grain(problem.columns);
  std::vector<std::array<double, 2>> band_sums(ceil_div(problem.rows, band_rows));
  parallel_for(std::ssize(band_sums), 1, [&](std::int64_t begin, std::int64_t end) {
    Runs candidate(problem.candidate, kRunLength);
    Runs reference(problem.reference, kRunLength);
    const Scratch<float> candidate_values(kRunLength);
    const Scratch<float> reference_values(kRunLength);
    const std::int64_t last_row = smaller(end * band_rows, problem.rows);
    for (std::int64_t row = begin * band_rows; row < last_row; ++row) {
      for_each_run(problem.columns, kRunLength, [&](std::int64_t column, std::int64_t count) {
        kernels.decode(candidate.read(problem.candidate.offset(row, column), count),
                       problem.candidate.dtype, count, 0, 1, candidate_values.data());
        kernels.decode(reference.read(problem.reference.offset(row, column), count),
                       problem.reference.dtype, count, 0, 1, reference_values.data());
        kernels.add_squared_error(candidate_values.data(), reference_values.data(), count,
                                  band_sums[row / band_rows].data());
      });
    }
  });
  for (const auto& [error, norm] : band_sums) {
    problem.sums[0] += error;
    problem.sums[1] += norm;
  }
}

void run(const RowSums& problem) {
  const Kernels& kernels = active_kernels();
  const std::int64_t grain = elementwise_grain(problem.columns);
  parallel_for(problem.rows, grain, [&](std::int64_t begin, std::int64_t end) {
    Runs codes(problem.codes, kRunLength);
    for (std::int64_t row = begin; row < end; ++row) {
      std::uint32_t sum = 0;
      for_each_run(problem.columns, kRunLength, [&](std::int64_t column, std::int64_t count) {
        sum += kernels.sum_int8(codes.read<std::uint8_t>(problem.codes.offset(row, column), count),
                                count);
      });
      problem.sums[row] = static_cast<std::int32_t>(sum);
    }
  });
}

}  // namespace narrowbit::cpu
