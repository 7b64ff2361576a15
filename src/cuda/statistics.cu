// The reductions of narrowbit/statistics.hpp.
#include "cuda/tile_walk.cuh"

namespace narrowbit::cuda {
namespace {

__global__ void __launch_bounds__(kTileThreads) column_amax(const ColumnAmax problem) {
  await_previous_kernel();
  for_each_tile(problem.rows, problem.columns, [&](const Tile& tile) {
    float values[kTileRowsPerThread];
    tile.load(problem.input, values);
    if (!tile.has_column) return;
    atomicMax(reinterpret_cast<std::uint32_t*>(problem.amax + tile.column),
              max_magnitude_bits(values));
  });
}

__device__ void add_across_warp(double value, double* total) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  if (threadIdx.x % kWarpSize == 0) atomicAdd(total, value);
}

__global__ void __launch_bounds__(kTileThreads) squared_error(const SquaredError problem) {
  await_previous_kernel();
  double error = 0;
  double energy = 0;
  for_each_tile(problem.rows, problem.columns, [&](const Tile& tile) {
    float candidate[kTileRowsPerThread];
    float reference[kTileRowsPerThread];
    tile.load(problem.candidate, candidate);
    tile.load(problem.reference, reference);
#pragma unroll
    for (int slot = 0; slot < kTileRowsPerThread; ++slot) {
      const double expected = reference[slot];
      const double difference = candidate[slot] - expected;
      error += difference * difference;
      energy += expected * expected;
    }
  });
  add_across_warp(error, problem.sums);
  add_across_warp(energy, problem.sums + 1);
}

constexpr int kRowsPerBlock = 8;  // a warp for each

__global__ void row_sums(const RowSums problem) {
  await_previous_kernel();
  const auto* codes = static_cast<const std::int8_t*>(problem.codes.data);
  const int lane = threadIdx.x % kWarpSize;
  for (std::int64_t row = blockIdx.x * kRowsPerBlock + threadIdx.x / kWarpSize; row < problem.rows;
       row += gridDim.x * kRowsPerBlock) {
    std::int32_t sum = 0;
    for (std::int64_t column = lane; column < problem.columns; column += kWarpSize) {
      sum += codes[problem.codes.offset(row, column)];
    }
    sum = __reduce_add_sync(kWholeWarp, sum);
    if (lane == 0) problem.sums[row] = sum;
  }
}

}  // namespace

void run(const ColumnAmax& problem, Queue queue) {
  launch<column_amax>(tile_walk_shape(problem, queue), queue, problem);
}

void run(const SquaredError& problem, Queue queue) {
  launch<squared_error>(tile_walk_shape(problem, queue), queue, problem);
}

void run(const RowSums& problem, Queue queue) {
  const unsigned grid = strided_grid(ceil_div(problem.rows, kRowsPerBlock), queue);
  launch<row_sums>({grid, kRowsPerBlock * kWarpSize}, queue, problem);
}

}  // namespace narrowbit::cuda
