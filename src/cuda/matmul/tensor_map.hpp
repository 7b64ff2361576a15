// Describes a matrix to the tensor memory accelerator.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "problems/matrix.hpp"

namespace narrowbit::cuda {

// Tiles are `tile_rows` rows of 64 or 128 bytes, in the swizzle of that width. Elements have 8 or
// 16 bits.
CUtensorMap swizzled_tile_map(const Matrix& matrix, std::int64_t rows, std::int64_t columns,
                              int tile_rows, int tile_bytes = 128);

// Tiles of `tile_rows` rows of 128 bytes, taken in runs of eight from the matrix's two halves in
// turn. Its coordinates are the column, the row in a run, the half and the run.
CUtensorMap interleaved_tile_map(const Matrix& matrix, std::int64_t rows, std::int64_t columns,
                                 int tile_rows);

}  // namespace narrowbit::cuda
