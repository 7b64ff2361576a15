// How an attention is cut into tiles, and where its workspace keeps what. Plain C++.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "cuda/hardware.hpp"
#include "cuda/heads/totals.hpp"
#include "problems/attention.hpp"

namespace narrowbit::cuda {

inline constexpr int kTileKeys = 128;
// Lane t of a quad has the scores of keys 32t to 32t + 31, which share a scale.
inline constexpr int kLaneKeys = 32;
inline constexpr int kTileScales = kTileKeys / kLaneKeys;
inline constexpr int kStripQueries = 64;
inline constexpr int kCellBytes = 16;  // the width of the tensor cores' cells, of 8 rows each
inline constexpr int kValueRun = 32;   // of channels, which a quad of lanes shares out

// Hopper's strips in a block: as many as the registers hold.
NARROWBIT_INLINE constexpr int sm90_strips(int head_size) { return head_size <= 128 ? 3 : 2; }
inline constexpr int kSm80Strips = 2;

// What a mask does to a strip of queries and a tile of keys.
enum class TileCover : std::uint8_t { Hidden, Open, Mixed };

// A bit for each key of a tile: whether any query gives weight to it, and to its value.
struct TileUse {
  std::uint32_t keys[kTileScales];
  std::uint32_t values[kTileScales];
};

struct alignas(16) AttentionCounters {
  std::uint32_t taken_blocks;
  std::uint32_t has_bad_starts;
};

struct AttentionPlan {
  bool hopper = false;
  int head_size = 0;  // of the kernel: 64, 128 or 256
  int block_queries = 0;
  int stored_key_channels = 0;
  int stored_value_channels = 0;  // 0 where the kernel reads the values as they are
  int statistics_channels = 0;

  // Each sequence of a head owns a range of slots: one for each of its tiles of keys, or blocks of
  // queries, and at most one to spare. Packed sequences gain an empty one at either end, which
  // takes the queries outside them all.
  int sequences = 1;
  int key_slots = 0;
  int query_slots = 0;
  std::int64_t blocks = 0;  // each piece counts as one
  // Where the last blocks would leave most of the GPU idle, they are cut into pieces of fewer
  // strips.
  std::int64_t whole_blocks = 0;
  int cut_blocks = 0;
  int piece_queries = 0;
  int band_heads = 1;  // query heads that run together, with their keys and values in L2

  // The mask's own sizes, which are 1 where it is broadcast.
  std::int64_t mask_batch = 0;
  std::int64_t mask_heads = 0;
  int mask_strips = 0;

  // These start as zeros. Statistics are [batch, key heads, sequences, statistics_channels].
  AttentionCounters* counters = nullptr;
  HeadProgress* progress = nullptr;
  ChannelTotals* totals = nullptr;
  float* key_means = nullptr;
  float* value_scales = nullptr;
  TileUse* uses = nullptr;  // [mask_batch, key heads or 1, key_slots]
  std::size_t cleared_bytes = 0;

  int* query_starts = nullptr;  // [sequences + 1], checked; null unless packed
  int* key_starts = nullptr;
  TileCover* covers = nullptr;    // [mask_batch, mask_heads, mask_strips, key_slots]
  float* key_scales = nullptr;    // [batch, key heads, key_slots, kTileScales]
  std::uint8_t* tiles = nullptr;  // [batch, key heads, key_slots], keys' codes and then values'
  std::size_t bytes = 0;

  [[nodiscard]] NARROWBIT_INLINE int key_bytes() const { return stored_key_channels * kTileKeys; }
  [[nodiscard]] NARROWBIT_INLINE int value_bytes() const {
    return stored_value_channels * kTileKeys;
  }
  [[nodiscard]] NARROWBIT_INLINE std::uint8_t* tile(std::int64_t slot) const {
    return tiles + slot * (key_bytes() + value_bytes());
  }
};

// With the diagonal at the top left, no query sees the keys past the last query.
NARROWBIT_INLINE std::int64_t visible_keys(Causal causal, std::int64_t queries, std::int64_t keys) {
  return causal == Causal::TopLeft ? smaller(queries, keys) : keys;
}

// The pointers are null if the problem's workspace is.
AttentionPlan plan_attention(const Attention& problem, const Hardware& hardware);

std::string to_string(const AttentionPlan& plan);

}  // namespace narrowbit::cuda
