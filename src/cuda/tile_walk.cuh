// A grid-strided walk over a matrix in 128x128 tiles, for kernels that take any strides.
#pragma once

#include <cstdint>

#include "cuda/format_dispatch.cuh"
#include "cuda/launch.cuh"
#include "formats/floats.hpp"
#include "narrowbit/quantized_matrix.hpp"
#include "problems/matrix.hpp"

namespace narrowbit::cuda {

// A thread owns one column of a tile and every fourth row.
inline constexpr int kTileThreads = 512;
inline constexpr int kTileRowStep = kTileThreads / kBlockSize;
inline constexpr int kTileRowsPerThread = kBlockSize / kTileRowStep;

struct Tile {
  std::int64_t first_row;
  std::int64_t rows;  // of the matrix
  std::int64_t column;
  bool has_column;

  // Calls body(slot, row) for each element that this thread owns.
  template <class Body>
  __device__ void for_each_row(Body body) const {
    if (!has_column) return;
#pragma unroll
    for (int slot = 0; slot < kTileRowsPerThread; ++slot) {
      if (const std::int64_t row = first_row + slot * kTileRowStep; row < rows) body(slot, row);
    }
  }

  // Elements outside the matrix read as 0. All loads are issued before any is used.
  __device__ void load(const Matrix& matrix, float (&values)[kTileRowsPerThread]) const {
    with_format(matrix.dtype, [&]<class Format>(Format) {
      typename Format::Storage stored[kTileRowsPerThread] = {};
      const auto* data = static_cast<const typename Format::Storage*>(matrix.data);
      for_each_row(
          [&](int slot, std::int64_t row) { stored[slot] = data[matrix.offset(row, column)]; });
#pragma unroll
      for (int slot = 0; slot < kTileRowsPerThread; ++slot)
        values[slot] = Format::decode(stored[slot]);
    });
  }
};

template <class Body>
__device__ void for_each_tile(std::int64_t rows, std::int64_t columns, Body body) {
  const std::int64_t across = ceil_div(columns, kBlockSize);
  const std::int64_t tiles = ceil_div(rows, kBlockSize) * across;
  for (std::int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const std::int64_t column = tile % across * kBlockSize + threadIdx.x % kBlockSize;
    body(Tile{tile / across * kBlockSize + threadIdx.x / kBlockSize, rows, column,
              column < columns});
  }
}

template <class Problem>
LaunchShape tile_walk_shape(const Problem& problem, Queue queue) {
  const std::int64_t tiles =
      ceil_div(problem.rows, kBlockSize) * ceil_div(problem.columns, kBlockSize);
  return {strided_grid(tiles, queue), kTileThreads};
}

__device__ inline std::uint32_t max_magnitude_bits(const float (&values)[kTileRowsPerThread]) {
  std::uint32_t bits = 0;
#pragma unroll
  for (const float value : values) bits = larger(bits, magnitude_bits(value));
  return bits;
}

}  // namespace narrowbit::cuda
