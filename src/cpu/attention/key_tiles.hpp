// The 8-bit copies of keys and values, in tiles of kTokenRun tokens.
#pragma once

#include <bitset>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/attention/sequence.hpp"
#include "cpu/scratch.hpp"
#include "cpu/token_buffer.hpp"

namespace narrowbit::cpu {

// key - mean = code * key_scale, and value = code * value_scale * channel_scale. With a scale on
// both sides, neither an outlying token nor an outlying channel coarsens the other values.
struct KeyTile {
  std::int64_t sequence = 0;
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::bitset<kTokenRun> unused_keys;  // see kAbsorbingBias
  std::bitset<kTokenRun> unused_values;
  // Each is filled up with zeros to a multiple of kKeyStep, in keys and in value channels.
  std::uint8_t* keys = nullptr;  // [key][KeyTiles::key_bytes()]
  Word* values = nullptr;        // codes [channel][kTokenRun]
  float* key_scales = nullptr;
  float* value_scales = nullptr;
  float* channel_scales = nullptr;
  float* key_shares = nullptr;  // see ChannelSummary
};

class KeyTiles {
 public:
  // Quantizes on many threads.
  KeyTiles(const Kernels& kernels, const Attention& problem,
           std::span<const HeadSequence> sequences);

  [[nodiscard]] std::span<const KeyTile> of(std::int64_t sequence) const {
    return std::span(tiles_).subspan(first_tiles_[sequence], sequences_[sequence].tiles());
  }
  // What was subtracted from the sequence's keys.
  [[nodiscard]] const ChannelValues& mean(std::int64_t sequence) const { return means_[sequence]; }
  [[nodiscard]] std::int64_t key_bytes() const { return round_up(problem_.channels, sizeof(Word)); }
  [[nodiscard]] std::int64_t value_channels() const {
    return round_up(problem_.value_channels, kKeyStep);
  }

 private:
  void lay_out();
  void find_unused(KeyTile& tile, MaskRows& mask) const;
  void sum_keys(const KeyTile& tile, TokenBuffer& buffer) const;
  void find_mean(std::int64_t sequence);
  void encode_keys(const KeyTile& tile, TokenBuffer& buffer) const;
  void encode_values(const KeyTile& tile, TokenBuffer& buffer) const;

  const Kernels& kernels_;
  const Attention& problem_;
  std::span<const HeadSequence> sequences_;
  std::vector<std::int64_t> first_tiles_;
  std::vector<KeyTile> tiles_;
  std::vector<ChannelValues> means_;
  Scratch<Word> codes_{0};
  Scratch<float> scales_{0};
};

}  // namespace narrowbit::cpu
