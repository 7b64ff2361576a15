// How a matmul kernel serves several experts: tokens are sorted by expert, and a table says which
// tile of them meets which expert's weight.
#pragma once

#include <cstdint>

#include "formats/arithmetic.hpp"

namespace narrowbit::cuda {

struct alignas(16) GroupTile {
  int expert;
  int first_token;
  int tokens;  // 0 in a spare tile
};

struct RowGroups {
  const GroupTile* tiles = nullptr;  // null in an ordinary product
  const int* out_rows = nullptr;     // of each sorted token
  std::int64_t tile_count = 0;       // enough for any routing
  std::int64_t channels = 0;         // of an expert
};

}  // namespace narrowbit::cuda
