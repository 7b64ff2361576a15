#include "cpu/attention/query_block.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace narrowbit::cpu {
namespace {

Word* as_words(float* values) { return reinterpret_cast<Word*>(values); }

}  // namespace

QueryBlock::QueryBlock(const Kernels& kernels, const Attention& problem, const KeyTiles& tiles)
    : kernels_(kernels),
      problem_(problem),
      tiles_(tiles),
      key_words_(tiles.key_bytes() / kernels.codes_per_word),
      out_width_(token_width(problem.value_channels)),
      queries_(kernels, problem.query, problem.channels),
      mask_(kernels, problem.mask),
      query_codes_(kRows * queries_.width()),
      query_words_(kRows * round_up(key_words_, 4)),
      keys_(kTokenRun * key_words_),
      values_(tiles.value_channels() * kTokenRun / kernels.codes_per_word),
      out_(kRows * out_width_),
      bias_(problem.mask.data == nullptr ? 0 : kernels.panel_rows * kTokenRun),
      unturned_(kernels.panel_rows * larger(kTokenRun, kMaxHeadSize)) {}

void QueryBlock::attend(const HeadSequence& sequence, std::int64_t index, std::int64_t first_row) {
  rows_ = smaller(kRows, sequence.rows() - first_row);
  load_queries(sequence, first_row, tiles_.mean(index));
  for (const KeyTile& tile : tiles_.of(index)) {
    if (tile.first > last_keys_[rows_ - 1]) break;
    if (static_cast<std::int64_t>(tile.unused_values.count()) != tile.count) add_tile(tile);
  }
  write_results(sequence);
}

QueryPanel QueryBlock::panel_at(std::int64_t row) {
  return {.words = query_words_.data() + row * round_up(key_words_, 4),
          .excess = excess_ + row,
          .factors = factors_ + row,
          .last_keys = last_keys_ + row,
          .peaks = peaks_ + row,
          .sums = sums_ + row,
          .out = out_.data() + row * out_width_};
}

void QueryBlock::load_queries(const HeadSequence& sequence, std::int64_t first_row,
                              const ChannelValues& key_mean) {
  const std::int64_t rows = round_up(rows_, kernels_.panel_rows);
  const std::int64_t width = queries_.width();
  std::int64_t offsets[kRows];
  QueryRow place = sequence.row_at(first_row);
  for (std::int64_t i = 0; i < rows; ++i) {
    places_[i] = place;
    offsets[i] = sequence.row_offset(problem_.query, place);
    mask_offsets_[i] = sequence.row_offset(problem_.mask, place);
    last_keys_[i] = static_cast<std::int32_t>(sequence.last_key_of(place.query));
    if (i + 1 < rows_) place = sequence.row_after(place);
  }
  queries_.gather(std::span(offsets, rows));
  for (std::int64_t i = 0; i < rows_ && problem_.log_sum_exp != nullptr; ++i) {
    mean_scores_[i] =
        problem_.scale *
        std::transform_reduce(key_mean.at, key_mean.at + problem_.channels, queries_.row(i), 0.0F);
  }
  queries_.normalize(rows, factors_);
  kernels_.encode(queries_.row(0), rows * width, {.divides = false}, DType::Int8,
                  /*truncates=*/false, query_codes_.data());
  for (std::int64_t i = 0; i < rows; ++i) {
    factors_[i] = factors_[i] * problem_.scale * kLog2E;
    excess_[i] = kernels_.weight_offset * kernels_.sum_int8(query_codes_.data() + i * width, width);
  }
  const std::int64_t panel_rows = kernels_.panel_rows;
  Word* const packed = as_words(unturned_.data());
  for (std::int64_t row = 0; row < rows; row += panel_rows) {
    kernels_.pack_activations(query_codes_.data() + row * width, panel_rows * width, packed);
    kernels_.transpose(packed, width / kernels_.codes_per_word, panel_rows, key_words_,
                       query_words_.data() + row * round_up(key_words_, 4), panel_rows);
  }
  std::fill_n(peaks_, rows, -kMaxFloat);
  std::fill_n(sums_, rows, 0.0F);
  std::fill_n(out_.data(), rows * out_width_, 0.0F);
}

void QueryBlock::add_tile(const KeyTile& tile) {
  kernels_.pack_weights(tile.keys, round_up(tile.count, kKeyStep) * tiles_.key_bytes(),
                        keys_.data());
  kernels_.pack_activations(reinterpret_cast<const std::uint8_t*>(tile.values),
                            tiles_.value_channels() * kTokenRun, values_.data());
  PackedKeys keys{.first = tile.first,
                  .count = 0,
                  .key_words = key_words_,
                  .value_channels = tiles_.value_channels(),
                  .keys = keys_.data(),
                  .values = values_.data(),
                  .key_scales = tile.key_scales,
                  .value_scales = tile.value_scales,
                  .channel_scales = tile.channel_scales,
                  .bias = nullptr};
  for (std::int64_t row = 0; row < rows_; row += kernels_.panel_rows) {
    keys.count = smaller(tile.count, last_keys_[row + kernels_.panel_rows - 1] + 1 - tile.first);
    if (keys.count <= 0) continue;
    if (problem_.mask.data != nullptr) keys.bias = load_bias(row, keys);
    kernels_.attend(panel_at(row), keys);
  }
}

// Null if the panel's rows share one row of zeros, as they mostly do under a padding mask.
const float* QueryBlock::load_bias(std::int64_t row, const PackedKeys& keys) {
  const std::int64_t panel_rows = kernels_.panel_rows;
  const std::int64_t* const offsets = mask_offsets_ + row;
  const bool is_shared = std::count(offsets, offsets + panel_rows, offsets[0]) == panel_rows;
  float* const bias = unturned_.data();
  for (std::int64_t i = 0; i < (is_shared ? 1 : panel_rows); ++i) {
    mask_.read(offsets[i], keys.first, keys.count, bias + i * kTokenRun);
  }
  if (is_shared && std::count(bias, bias + keys.count, 0.0F) == keys.count) return nullptr;
  kernels_.transpose(as_words(bias), is_shared ? 0 : kTokenRun, panel_rows,
                     round_up(keys.count, kKeyStep), as_words(bias_.data()), panel_rows);
  return bias_.data();
}

void QueryBlock::write_results(const HeadSequence& sequence) {
  const int channels = problem_.value_channels;
  Runs out(problem_.out.data, problem_.out.dtype, problem_.out.channel_stride, channels);
  const std::int64_t panel_rows = kernels_.panel_rows;
  for (std::int64_t i = 0; i < rows_; ++i) {
    const std::int64_t lane = i & (panel_rows - 1);
    if (lane == 0) {
      kernels_.transpose(as_words(panel_at(i).out), panel_rows, out_width_, panel_rows,
                         as_words(unturned_.data()), out_width_);
    }
    float* const values = unturned_.data() + lane * out_width_;
    const bool saw_no_key = sums_[i] == 0;
    if (saw_no_key) std::fill_n(values, channels, 0.0F);  // even beside a neighbour's NaN value
    const QueryRow row = places_[i];
    out.write(sequence.row_offset(problem_.out, row), channels,
              [&](void* run) { kernels_.narrow(values, channels, problem_.out.dtype, run); });
    if (problem_.log_sum_exp == nullptr) continue;
    const std::int64_t head = sequence.batch * problem_.query_heads + sequence.head_of(row);
    problem_.log_sum_exp[head * problem_.queries + sequence.first_query + row.query] =
        saw_no_key ? minus_infinity() : (peaks_[i] + std::log2(sums_[i])) * kLn2 + mean_scores_[i];
  }
}

}  // namespace narrowbit::cpu
