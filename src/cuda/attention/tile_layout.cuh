// The order of codes in a prepared tile. A tile goes to shared memory as it is, in one copy, and
// the order makes what a lane holds contiguous: 32 keys of a mask's row, and 8 channels of the
// output.
#pragma once

#include "cuda/attention/plan.hpp"

namespace narrowbit::cuda {

// Keys are [channels / 16][128 rows][16 channels]. Row 8j + 2t + e holds key 32t + 2j + e.
inline constexpr int kKeyColumnBytes = kTileKeys * kCellBytes;

__device__ inline int row_of_key(int key) { return key % 32 / 2 * 8 + key / 32 * 2 + key % 2; }

// Values are [channels / 8][8 cells][8 rows][16 keys]. Bytes 4t to 4t + 3 of a row of cell c hold
// the keys from 32t + 4c on. In each run of 32, row 8j + 2t + e holds channel 8t + 2j + e.
inline constexpr int kValueCellBytes = 8 * kCellBytes;
inline constexpr int kValueRowGroupBytes = 8 * kTileKeys;

__device__ inline int channel_of_row(int row) {
  return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
}

}  // namespace narrowbit::cuda
