// From a slot of a head to its sequence, and from a block's number to its work.
#pragma once

#include <cstdint>

#include "cuda/attention/plan.hpp"
#include "cuda/launch.cuh"

namespace narrowbit::cuda {

struct Sequence {
  int index = 0;
  int first_query = 0;
  int queries = 0;
  int first_key = 0;
  int keys = 0;  // without those that causality hides from every query
  int diagonal = 0;

  __device__ Sequence(const Attention& problem, const AttentionPlan& plan, int sequence)
      : index(sequence), queries(problem.queries), keys(problem.keys) {
    if (problem.is_packed()) {
      first_query = plan.query_starts[index], queries = plan.query_starts[index + 1] - first_query;
      first_key = plan.key_starts[index], keys = plan.key_starts[index + 1] - first_key;
    }
    diagonal = diagonal_shift(problem.causal, queries, keys);
    keys = visible_keys(problem.causal, queries, keys);
  }

  __device__ int first_key_slot() const { return first_key / kTileKeys + index; }
  __device__ int tiles() const { return (keys + kTileKeys - 1) / kTileKeys; }
};

// The last sequence whose slots, of `size` tokens each, start at or before `slot`; else the first.
__device__ inline int sequence_of_slot(const int* starts, int sequences, int size, int slot) {
  int low = 0;
  for (int high = sequences; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (starts[middle] / size + middle <= slot ? low : high) = middle;
  }
  return low;
}

struct QueryBlock {
  unsigned batch;
  unsigned head;
  int first_query;
  int queries;  // not positive in a spare slot
  int first_key;
  int keys;
  int diagonal;  // the block's query i sees the keys up to diagonal + i
  int first_tile;
  int end_tile;
  int cover_stride;         // from one strip's covers to the next's
  const TileCover* covers;  // of the first strip; null with no mask
  std::int64_t first_slot;  // of the sequence's keys, counted through all heads
  std::int64_t statistics;  // the offset of the sequence's

  // The tiles from here on hold no key that the queries before `end` see.
  __device__ int tiles_seen_before(int end) const {
    return (clamped(diagonal + end, 0, keys) + kTileKeys - 1) / kTileKeys;
  }

  // The tiles before this hold only keys that `query` and all after it see.
  __device__ int tiles_whole_from(int query) const {
    return clamped(diagonal + query + 1, 0, keys) / kTileKeys;
  }

  __device__ TileCover cover(int strip, int tile) const {
    return covers[strip * cover_stride + tile];
  }
};

// Drops the tiles at either end that the mask hides from the whole block.
__device__ inline void trim_hidden_tiles(QueryBlock& block) {
  int first = block.end_tile;
  int end = 0;
  for (int strip = 0; strip * kStripQueries < block.queries; ++strip) {
#pragma unroll 1
    for (int tile = threadIdx.x % kWarpSize; tile < block.end_tile; tile += kWarpSize) {
      if (block.cover(strip, tile) != TileCover::Hidden)
        first = smaller(first, tile), end = larger(end, tile + 1);
    }
  }
  block.end_tile = __reduce_max_sync(kWholeWarp, end);
  block.first_tile = smaller(__reduce_min_sync(kWholeWarp, first), block.end_tile);
}

// A whole warp calls this. Within a band of heads, the blocks with the most keys come first.
template <int Queries>
__device__ QueryBlock find_block(const Attention& problem, const AttentionPlan& plan,
                                 unsigned number) {
  int skipped = 0;
  int most = Queries;
  if (number >= plan.whole_blocks) {
    const unsigned piece = number - plan.whole_blocks;
    number = plan.whole_blocks + piece % plan.cut_blocks;
    skipped = piece / plan.cut_blocks * plan.piece_queries;
    most = smaller(plan.piece_queries, Queries - skipped);
  }
  const unsigned query_heads = problem.query_heads;
  const unsigned band_start = number / (plan.band_heads * plan.query_slots) * plan.band_heads;
  const unsigned band_heads =
      smaller<unsigned>(plan.band_heads, problem.batch * query_heads - band_start);
  const unsigned within = number - band_start * plan.query_slots;
  const unsigned flat_head = band_start + within % band_heads;
  int slot = within / band_heads;
  if (problem.causal != Causal::None || plan.mask_strips > 1) slot = plan.query_slots - 1 - slot;

  const Sequence sequence(problem, plan,
                          sequence_of_slot(plan.query_starts, plan.sequences, Queries, slot));
  const int position = (slot - sequence.first_query / Queries - sequence.index) * Queries + skipped;
  const std::int64_t key_head =
      flat_head / (query_heads / static_cast<unsigned>(problem.key_heads));
  QueryBlock block{};
  block.batch = flat_head / query_heads;
  block.head = flat_head % query_heads;
  block.first_query = sequence.first_query + position;
  block.queries = smaller(sequence.queries - position, most);
  block.first_key = sequence.first_key;
  block.keys = sequence.keys;
  block.diagonal = smaller<std::int64_t>(std::int64_t{sequence.diagonal} + position, sequence.keys);
  block.end_tile = block.queries > 0 ? block.tiles_seen_before(block.queries) : 0;
  block.first_slot = key_head * plan.key_slots + sequence.first_key_slot();
  block.statistics = (key_head * plan.sequences + sequence.index) * plan.statistics_channels;
  if (plan.covers != nullptr) {
    const std::int64_t plane = (plan.mask_batch > 1 ? block.batch : 0) * plan.mask_heads +
                               (plan.mask_heads > 1 ? block.head : 0);
    block.cover_stride = plan.mask_strips > 1 ? plan.key_slots : 0;
    block.covers = plan.covers + plane * plan.mask_strips * plan.key_slots +
                   std::int64_t{position / kStripQueries} * block.cover_stride;
    trim_hidden_tiles(block);
  }
  return block;
}

// The index in AttentionPlan::uses of a key head's first tile.
__device__ inline std::int64_t first_use(const Attention& problem, const AttentionPlan& plan,
                                         std::int64_t batch, std::int64_t key_head) {
  const std::int64_t own_batch = plan.mask_batch > 1 ? batch : 0;
  return (plan.mask_heads > 1 ? own_batch * problem.key_heads + key_head : own_batch) *
         plan.key_slots;
}

}  // namespace narrowbit::cuda
