// Takes a block of queries through the keys of their sequence.
#pragma once

#include <cstdint>

#include "cpu/attention/key_tiles.hpp"
#include "cpu/attention/sequence.hpp"
#include "cpu/scratch.hpp"
#include "cpu/token_buffer.hpp"

namespace narrowbit::cpu {

// One object serves one thread.
class QueryBlock {
 public:
  // These share the work of fetching and packing each tile.
  static constexpr std::int64_t kRows = kTokenRun;

  QueryBlock(const Kernels& kernels, const Attention& problem, const KeyTiles& tiles);

  // Writes the results of up to kRows rows of the sequence that has `index` among the tiles.
  void attend(const HeadSequence& sequence, std::int64_t index, std::int64_t first_row);

 private:
  void load_queries(const HeadSequence& sequence, std::int64_t first_row,
                    const ChannelValues& key_mean);
  void add_tile(const KeyTile& tile);
  const float* load_bias(std::int64_t row, const PackedKeys& keys);
  void write_results(const HeadSequence& sequence);
  // The panel that starts at `row`.
  [[nodiscard]] QueryPanel panel_at(std::int64_t row);

  const Kernels& kernels_;
  const Attention& problem_;
  const KeyTiles& tiles_;
  std::int64_t key_words_;
  std::int64_t out_width_;
  std::int64_t rows_ = 0;
  TokenBuffer queries_;
  MaskRows mask_;
  Scratch<std::uint8_t> query_codes_;
  Scratch<Word> query_words_;
  Scratch<Word> keys_;
  Scratch<Word> values_;
  Scratch<float> out_;
  Scratch<float> bias_;
  Scratch<float> unturned_;  // a panel's rows, on their way to or from a transposition
  // For each row; those that fill up the last panel repeat the last real one.
  QueryRow places_[kRows];
  std::int64_t mask_offsets_[kRows];
  std::int32_t last_keys_[kRows];
  std::uint32_t excess_[kRows];
  float factors_[kRows];
  float peaks_[kRows];
  float sums_[kRows];
  float mean_scores_[kRows];  // what smoothing took from each of the row's scores
};

}  // namespace narrowbit::cpu
