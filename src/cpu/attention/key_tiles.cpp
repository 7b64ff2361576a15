#include "cpu/attention/key_tiles.hpp"

#include <algorithm>

#include "cpu/parallel.hpp"
#include "problems/head_quantization.hpp"

namespace narrowbit::cpu {
namespace {

constexpr std::int64_t kWordsPerChannel = kTokenRun / sizeof(Word);

// Returns the number of rows, with the padding.
std::int64_t clear_unused(const TokenBuffer& buffer, std::int64_t count,
                          const std::bitset<kTokenRun>& unused) {
  for (std::int64_t key = unused.any() ? 0 : count; key < count; ++key) {
    if (unused[key]) buffer.clear(key, 1);
  }
  const std::int64_t rows = round_up(count, kKeyStep);
  buffer.clear(count, rows - count);
  return rows;
}

// From the tokens' largest magnitudes to finite scales, which are equal but for the outliers'.
void level_outliers(std::span<float> amax) {
  constexpr float kShare = 0.5F / kTokenRun;  // so that the sum of a tile's scales is finite
  float sizes[kTokenRun];
  std::int64_t count = 0;
  for (float& size : amax) {
    size = is_finite(size) ? size * kShare : 0;
    sizes[count] = size;
    count += size > 0 ? 1 : 0;
  }
  float usual = kLeastTokenScale;
  if (count > 0) {
    // The median of a sample is as good, and much faster to find.
    constexpr std::int64_t kSample = 15;
    for (std::int64_t i = 0; i < kSample && count > kSample; ++i)
      sizes[i] = sizes[i * count / kSample];
    count = smaller(count, kSample);
    float* const median = sizes + (count - 1) / 2;
    std::nth_element(sizes, median, sizes + count);
    usual = larger(usual, 2 * *median);
  }
  for (float& size : amax) size = larger(size, usual);
}

}  // namespace

KeyTiles::KeyTiles(const Kernels& kernels, const Attention& problem,
                   std::span<const HeadSequence> sequences)
    : kernels_(kernels), problem_(problem), sequences_(sequences), means_(sequences.size()) {
  lay_out();
  const std::int64_t grain = elementwise_grain(kTokenRun * problem.channels);
  parallel_for(std::ssize(tiles_), grain, [&](std::int64_t begin, std::int64_t end) {
    MaskRows mask(kernels, problem.mask);
    TokenBuffer keys(kernels, problem.key, problem.channels);
    TokenBuffer values(kernels, problem.value, problem.value_channels);
    for (KeyTile& tile : std::span(tiles_).subspan(begin, end - begin)) {
      if (problem.mask.data != nullptr) find_unused(tile, mask);
      if (problem.smooth_keys) sum_keys(tile, keys);
      encode_values(tile, values);
    }
  });
  for (std::int64_t i = 0; i < std::ssize(sequences) && problem.smooth_keys; ++i) find_mean(i);
  parallel_for(std::ssize(tiles_), grain, [&](std::int64_t begin, std::int64_t end) {
    TokenBuffer keys(kernels, problem.key, problem.channels);
    for (std::int64_t i = begin; i < end; ++i) encode_keys(tiles_[i], keys);
  });
}

void KeyTiles::lay_out() {
  for (std::int64_t i = 0; i < std::ssize(sequences_); ++i) {
    first_tiles_.push_back(std::ssize(tiles_));
    for_each_run(sequences_[i].keys, kTokenRun, [&](std::int64_t first, std::int64_t count) {
      KeyTile& tile = tiles_.emplace_back();
      tile.sequence = i;
      tile.first = first;
      tile.count = count;
    });
  }
  const std::int64_t words = (key_bytes() + value_channels()) * kWordsPerChannel;
  const std::int64_t floats = 2 * kTokenRun + value_channels() + problem_.channels;
  codes_ = Scratch<Word>(std::ssize(tiles_) * words);
  scales_ = Scratch<float>(std::ssize(tiles_) * floats);
  for (std::int64_t i = 0; i < std::ssize(tiles_); ++i) {
    KeyTile& tile = tiles_[i];
    tile.values = codes_.data() + i * words;
    tile.keys = reinterpret_cast<std::uint8_t*>(tile.values + value_channels() * kWordsPerChannel);
    tile.key_scales = scales_.data() + i * floats;
    tile.value_scales = tile.key_scales + kTokenRun;
    tile.channel_scales = tile.value_scales + kTokenRun;
    tile.key_shares = tile.channel_scales + value_channels();
  }
}

// From the last query, which under most masks sees every key that any query does.
void KeyTiles::find_unused(KeyTile& tile, MaskRows& mask) const {
  const HeadSequence& sequence = sequences_[tile.sequence];
  const std::int64_t heads = problem_.mask.head_stride == 0 ? 1 : sequence.group;
  const std::int64_t first_query = problem_.mask.token_stride == 0 ? sequence.queries - 1 : 0;
  float bias[kTokenRun];
  float highest[kTokenRun];
  std::fill_n(highest, kTokenRun, minus_infinity());
  for (std::int64_t query = sequence.queries - 1; query >= first_query; --query) {
    const std::int64_t count = smaller(tile.count, sequence.last_key_of(query) + 1 - tile.first);
    int absorbed = 0;
    for (std::int64_t head = 0; head < heads && count > 0; ++head) {
      mask.read(sequence.row_offset(problem_.mask, {query, head}), tile.first, count, bias);
      absorbed = 0;
      for (std::int64_t key = 0; key < count; ++key) {
        // NaN counts as visible.
        highest[key] = larger(highest[key], bias[key] < kAbsorbingBias ? bias[key] : 0.0F);
        absorbed |= highest[key] < kAbsorbingBias ? 1 : 0;
      }
    }
    if (absorbed == 0) break;
  }
  for (std::int64_t key = 0; key < tile.count; ++key) {
    tile.unused_keys[key] = highest[key] < kAbsorbingBias;
    tile.unused_values[key] = highest[key] == minus_infinity();
  }
}

void KeyTiles::sum_keys(const KeyTile& tile, TokenBuffer& buffer) const {
  const std::int64_t offset = sequences_[tile.sequence].key_offset(problem_.key, tile.first);
  const auto summarize_used = [&] {
    buffer.load(offset, tile.count);
    return buffer.summarize(clear_unused(buffer, tile.count, tile.unused_keys));
  };
  const ChannelSummary summary =
      tile.unused_keys.any() ? summarize_used() : buffer.summarize_source(offset, tile.count);
  std::copy_n(summary.shares, problem_.channels, tile.key_shares);
}

void KeyTiles::find_mean(std::int64_t sequence) {
  double sums[kMaxHeadSize] = {};
  std::int64_t used = 0;
  for (const KeyTile& tile : of(sequence)) {
    used += tile.count - static_cast<std::int64_t>(tile.unused_keys.count());
    for (int c = 0; c < problem_.channels; ++c) sums[c] += tile.key_shares[c];
  }
  for (int c = 0; c < problem_.channels && used > 0; ++c) {
    means_[sequence].at[c] = channel_mean(sums[c] * kTokenRun, used);
  }
}

void KeyTiles::encode_keys(const KeyTile& tile, TokenBuffer& buffer) const {
  buffer.load(sequences_[tile.sequence].key_offset(problem_.key, tile.first), tile.count,
              means_[tile.sequence]);
  const std::int64_t rows = clear_unused(buffer, tile.count, tile.unused_keys);
  buffer.normalize(rows, tile.key_scales);
  if (key_bytes() != problem_.channels) std::fill_n(tile.keys, rows * key_bytes(), 0);
  buffer.encode_tokens(rows, 1,
                       {.data = tile.keys, .dtype = DType::Int8, .token_stride = key_bytes()}, 0);
}

// Outlying tokens are scaled down first, so that they do not set the channels' scales. Then each
// token is scaled up until one of its channels fills the codes.
void KeyTiles::encode_values(const KeyTile& tile, TokenBuffer& buffer) const {
  buffer.load(sequences_[tile.sequence].key_offset(problem_.value, tile.first), tile.count);
  const std::int64_t rows = clear_unused(buffer, tile.count, tile.unused_values);
  kernels_.measure_tokens(buffer.row(0), rows, buffer.width(), nullptr, tile.value_scales);
  level_outliers(std::span(tile.value_scales, rows));
  kernels_.divide_tokens(buffer.row(0), rows, buffer.width(), tile.value_scales);

  const ChannelSummary summary = buffer.summarize(rows);
  ChannelValues factors;
  for (std::int64_t c = 0; c < value_channels(); ++c) {
    const Coding coding = channel_coding(summary.lows[c], summary.highs[c], 0, Int8::kMax);
    tile.channel_scales[c] = coding.scale;
    factors.at[c] = coding.factor;
  }

  constexpr float kLeastFill = 0x1p-24F;  // times kLeastTokenScale is still a normal float
  float fills[kTokenRun];
  kernels_.measure_tokens(buffer.row(0), rows, buffer.width(), factors.at, fills);
  for (std::int64_t key = 0; key < rows; ++key) {
    fills[key] = is_finite(fills[key]) ? larger(fills[key] / Int8::kMax, kLeastFill) : 1;
    tile.value_scales[key] *= fills[key];
  }
  kernels_.divide_tokens(buffer.row(0), rows, buffer.width(), fills);
  std::fill(tile.values + problem_.value_channels * kWordsPerChannel,
            tile.values + value_channels() * kWordsPerChannel, 0);
  buffer.encode_channels(rows, factors, DType::Int8, tile.values);
}

}  // namespace narrowbit::cpu
