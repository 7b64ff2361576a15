// Attention of a panel of queries to a tile of keys. kernels/table.hpp has the contracts.
//
// Vector lanes run over queries, so the softmax needs no reduction across lanes. Both products are
// on 8-bit codes: the softmax's weights become unsigned bytes, with a scale for each query and
// tile.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/kernels/tile_product.hpp"
#include "cpu/simd/codecs.hpp"
#include "problems/attention.hpp"

namespace narrowbit::cpu {

// Adding this rounds a small float to a whole number, which then fills the sum's lowest bits.
inline constexpr float kRoundingShift = 0x1.8p23F;

// 2^x for x <= 0, within 1.1e-4 and exact at 0. NaN stays.
template <class V>
NARROWBIT_INLINE Floats<V> power_of_two(Floats<V> x) {
  // Smaller powers count for nothing, and would lead to slow subnormal products.
  constexpr float kLeastExponent = -64;
  constexpr float kBiasedShift = kRoundingShift + 127;
  const Floats<V> shifted = x + kBiasedShift;
  const Floats<V> fraction = x - (shifted - kBiasedShift);
  auto series = splat<Floats<V>>(0.05500893F);
  series = V::multiply_add(series, fraction, splat<Floats<V>>(0.24221096F));
  series = V::multiply_add(series, fraction, splat<Floats<V>>(0.69328293F));
  series = V::multiply_add(series, fraction, splat<Floats<V>>(1.0F));
  const auto whole = reinterpret_cast<Floats<V>>(reinterpret_cast<Bits<V>>(shifted) << 23);
  return x < kLeastExponent ? Floats<V>{} : series * whole;
}

template <class V>
void decode_bias(const void* source, DType dtype, std::int64_t count, float* buffer) {
  const auto hidden = splat<Floats<V>>(minus_infinity());
  const auto decode_as = [=](auto format, auto bias_of) {
    load_row<V>(format, source, count, [=](std::int64_t i, FloatPair<V> values) {
      store(buffer + i, bias_of(values.low));
      store(buffer + i + V::kLanes, bias_of(values.high));
    });
  };
  if (dtype == DType::UInt8) {
    decode_as(Int8{}, [=](Floats<V> flags) { return flags == 0 ? hidden : Floats<V>{}; });
    return;
  }
  dispatch_float(dtype, [=](auto format) {
    decode_as(format, [](Floats<V> bias) {
      const Ints<V> finite = magnitudes<V>(bias) < static_cast<std::int32_t>(kInfinityBits);
      return finite ? V::clamp(bias * kLog2E, -kMaxFloat, kMaxFloat) : bias;
    });
  });
}

template <class V>
class TileAttention {
 public:
  TileAttention(const QueryPanel& panel, const PackedKeys& tile)
      : panel_(panel), tile_(tile), keys_(round_up(tile.count, kKeyStep)) {}

  void run() {
    if (tile_.bias != nullptr && is_hidden()) return;
    const bool is_cut = keys_ - 1 > panel_.last_keys[0] - tile_.first;
    if (tile_.bias != nullptr) {
      score<true, true>();
    } else if (is_cut) {
      score<false, true>();
    } else {
      score<false, false>();
    }
    for (int v = 0; v < kPanelVectors; ++v) weigh(v);
    add_values();
  }

 private:
  static constexpr std::int64_t kRows = kPanelVectors * V::kLanes;
  // Sums fill half of the registers; more columns would not divide the usual head sizes.
  static constexpr int kColumns = V::kRegisters / 2 / kPanelVectors;
  static_assert(kKeyStep % kColumns == 0 && kKeyStep % V::kCodesPerWord == 0);
  // Rounding can add 1.
  static constexpr float kLargestWeight = 254;

  // Vector `v` of line `line` of an array [lines][kRows].
  template <class T>
  NARROWBIT_INLINE static T* at(T* lines, std::int64_t line, int v) {
    return lines + line * kRows + std::int64_t{v} * V::kLanes;
  }

  // Calls `finish(column, v, sums)` for kColumns dot products of the panel's lines with `words`.
  template <bool PanelIsUnsigned, class Finish>
  NARROWBIT_INLINE static void multiply(const Word* panel, const Word* words, std::int64_t stride,
                                        std::int64_t steps, const Bits<V> (&start)[kPanelVectors],
                                        Finish finish) {
    Bits<V> sums[kColumns * kPanelVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kColumns * kPanelVectors; ++i) sums[i] = start[i % kPanelVectors];
    std::int64_t step = 0;
    do {
#pragma GCC unroll 16
      for (int i = 0; i < kColumns * kPanelVectors; ++i) {
        const auto line = load<Bits<V>>(at(panel, step, i % kPanelVectors));
        const auto word = splat<Bits<V>>(load<Word>(words + i / kPanelVectors * stride + step));
        sums[i] =
            PanelIsUnsigned ? V::add_dot(sums[i], line, word) : V::add_dot(sums[i], word, line);
      }
    } while (++step < steps);
#pragma GCC unroll 16
    for (int i = 0; i < kColumns * kPanelVectors; ++i) {
      finish(i / kPanelVectors, i % kPanelVectors,
             to_floats<V>(reinterpret_cast<Ints<V>>(sums[i])));
    }
  }

  // A bias that absorbs its score hides the key from a query that has already seen a real one.
  [[nodiscard]] bool is_hidden() const {
    for (int v = 0; v < kPanelVectors; ++v) {
      const auto peak = load<Floats<V>>(at(panel_.peaks, 0, v));
      const Floats<V> limit = peak > kAbsorbingBias / 2 ? splat<Floats<V>>(kAbsorbingBias)
                                                        : splat<Floats<V>>(-kMaxFloat);
      for (std::int64_t first = 0; first < tile_.count; first += kKeyStep) {
        Ints<V> hidden = ~Ints<V>{};
        for (std::int64_t key = first; key < smaller(first + kKeyStep, tile_.count); ++key) {
          hidden &= load<Floats<V>>(at(tile_.bias, key, v)) < limit;
        }
        if (largest_lane<V>(hidden) == 0) return false;
      }
    }
    return true;
  }

  template <bool HasBias, bool IsCut>
  __attribute__((noinline)) void score() {
    const PackedKeys tile = tile_;
    Bits<V> start[kPanelVectors];
    Floats<V> factors[kPanelVectors];
    Floats<V> peaks[kPanelVectors];
    Ints<V> last[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) {
      start[v] = -load<Bits<V>>(at(panel_.excess, 0, v));
      factors[v] = load<Floats<V>>(at(panel_.factors, 0, v));
      peaks[v] = load<Floats<V>>(at(panel_.peaks, 0, v));
      last[v] = load<Ints<V>>(at(panel_.last_keys, 0, v)) - static_cast<std::int32_t>(tile.first);
    }
    for (std::int64_t first = 0; first < keys_; first += kColumns) {
      multiply<false>(panel_.words, tile.keys + first * tile.key_words, tile.key_words,
                      tile.key_words, start, [&](int column, int v, Floats<V> sums) {
                        const std::int64_t key = first + column;
                        Floats<V> scores = sums * tile.key_scales[key] * factors[v];
                        if constexpr (HasBias) scores += load<Floats<V>>(at(tile.bias, key, v));
                        if constexpr (IsCut) {
                          scores = last[v] < static_cast<std::int32_t>(key)
                                       ? splat<Floats<V>>(minus_infinity())
                                       : scores;
                        }
                        peaks[v] = lane_max(scores, peaks[v]);
                        store(at(scores_, key, v), scores);
                      });
    }
    for (int v = 0; v < kPanelVectors; ++v) peaks_[v] = peaks[v];
  }

  // Advances the softmax, and turns scores into weights for the values' codes.
  __attribute__((noinline)) void weigh(int v) {
    const Floats<V> peak = peaks_[v];
    const float* const value_scales = tile_.value_scales;
    const std::int64_t keys = keys_;
    Floats<V> sum{};
    Floats<V> running{};
    auto heaviest = splat<Floats<V>>(0x1p-118F);  // kLargestWeight over this is finite
#pragma GCC unroll 4
    for (std::int64_t key = 0; key < keys; ++key) {
      const Floats<V> power = power_of_two<V>(load<Floats<V>>(at(scores_, key, v)) - peak);
      const Floats<V> weight = power * value_scales[key];
      sum += power;
      heaviest = lane_max(weight, heaviest);
      running += weight;
      store(at(scores_, key, v), running);
    }

    // Rounding the running total, not each weight, keeps the mass of a tail of small weights.
    const Floats<V> factor = kLargestWeight / heaviest;
    const auto shift = splat<Floats<V>>(kRoundingShift);
    auto before = reinterpret_cast<Bits<V>>(shift);
    for (std::int64_t step = 0; step < keys / V::kCodesPerWord; ++step) {
      Bits<V> word{};
#pragma GCC unroll 4
      for (int i = 0; i < V::kCodesPerWord; ++i) {
        const auto total = load<Floats<V>>(at(scores_, step * V::kCodesPerWord + i, v));
        const auto rounded = reinterpret_cast<Bits<V>>(V::multiply_add(total, factor, shift));
        word |= (rounded - before) << (32 / V::kCodesPerWord * i);
        before = rounded;
      }
      store(at(weights_, step, v), word);
    }

    const Floats<V> earlier = load<Floats<V>>(at(panel_.sums, 0, v)) *
                              power_of_two<V>(load<Floats<V>>(at(panel_.peaks, 0, v)) - peak);
    sum += earlier;
    store(at(panel_.peaks, 0, v), peak);
    store(at(panel_.sums, 0, v), sum);
    const Floats<V> divisor = sum == 0 ? splat<Floats<V>>(1.0F) : sum;
    earlier_shares_[v] = earlier / divisor;
    weight_scales_[v] = heaviest / kLargestWeight / divisor;
  }

  __attribute__((noinline)) void add_values() {
    constexpr std::int64_t kStride = kTokenRun / V::kCodesPerWord;
    const PackedKeys tile = tile_;
    float* const out = panel_.out;
    for (std::int64_t first = 0; first < tile.value_channels; first += kColumns) {
      multiply<true>(weights_, tile.values + first * kStride, kStride, keys_ / V::kCodesPerWord, {},
                     [&](int column, int v, Floats<V> sums) {
                       float* const place = at(out, first + column, v);
                       store(place, V::multiply_add(sums * tile.channel_scales[first + column],
                                                    weight_scales_[v],
                                                    load<Floats<V>>(place) * earlier_shares_[v]));
                     });
    }
  }

  Floats<V> peaks_[kPanelVectors];
  Floats<V> earlier_shares_[kPanelVectors];
  Floats<V> weight_scales_[kPanelVectors];
  float scores_[kTokenRun * kRows];
  Word weights_[kTokenRun / V::kCodesPerWord * kRows];
  const QueryPanel& panel_;
  const PackedKeys& tile_;
  std::int64_t keys_;
};

template <class V>
void attend(const QueryPanel& panel, const PackedKeys& tile) {
  TileAttention<V>(panel, tile).run();
}

}  // namespace narrowbit::cpu
