// Calibrated int4 rounding. Each lane has an output of its own, so the width changes no bit.
// kernels/table.hpp has the contracts.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/simd/vector.hpp"
#include "problems/rounding.hpp"

namespace narrowbit::cpu {

// Independent sums, enough to hide the latency of an addition.
inline constexpr int kRoundingVectors = 4;

template <class V>
NARROWBIT_INLINE Floats<V> nearest_int4(Floats<V> quotient) {
  constexpr float kIntegersOnly = 12582912.0F;  // 1.5 * 2^23, where floats have no fraction
  const auto clamped =
      lane_min(lane_max(quotient, splat<Floats<V>>(-8.0F)), splat<Floats<V>>(7.0F));
  return (clamped + kIntegersOnly) - kIntegersOnly;
}

template <class V>
void search_scales(const float* strip, const float* importance, std::int64_t inputs, float* scales,
                   float* errors) {
  // Keeps the reciprocal finite, and gives a group of zeros a scale.
  constexpr float kLeastScale = 1e-30F;
  for (std::int64_t lane = 0; lane < kChunk; lane += V::kLanes) {
    const auto weights = [&](std::int64_t j) { return load<Floats<V>>(strip + j * kChunk + lane); };
    Ints<V> amax{};
    for (std::int64_t j = 0; j < inputs; ++j) amax = lane_max(amax, magnitudes<V>(weights(j)));
    Floats<V> best_scale{};
    Floats<V> best_error{};
    for (int candidate = 0; candidate < ScaleSearch::kCandidates; ++candidate) {
      const float shrink =
          1.0F - 0.5F * static_cast<float>(candidate) / (ScaleSearch::kCandidates - 1);
      const Floats<V> scale = lane_max(reinterpret_cast<Floats<V>>(amax) * (shrink / 7.0F),
                                       splat<Floats<V>>(kLeastScale));
      const Floats<V> reciprocal = 1.0F / scale;
      Floats<V> error{};
      for (std::int64_t j = 0; j < inputs; ++j) {
        const Floats<V> miss = weights(j) - nearest_int4<V>(weights(j) * reciprocal) * scale;
        error += miss * miss * importance[j];
      }
      const Ints<V> wins = (error < best_error) | splat<Ints<V>>(candidate == 0 ? -1 : 0);
      best_scale = wins ? scale : best_scale;
      best_error = wins ? error : best_error;
    }
    store(scales + lane, best_scale);
    store(errors + lane, best_error);
  }
}

template <class V>
void round_compensating(const RoundingStrip& strip) {
  for (std::int64_t first = 0; first < kChunk; first += kRoundingVectors * V::kLanes) {
    for (std::int64_t j = 0; j < strip.inputs; ++j) {
      const auto at = [&](std::int64_t input, std::int64_t vector) {
        return input * kChunk + first + vector * V::kLanes;
      };
      Floats<V> carried[kRoundingVectors];
      for (int v = 0; v < kRoundingVectors; ++v) {
        carried[v] = load<Floats<V>>(strip.errors + at(j, v));
      }
      for (std::int64_t i = 0; i < j; ++i) {
        const float share = strip.feedback[j * strip.inputs + i];
        for (int v = 0; v < kRoundingVectors; ++v) {
          carried[v] += load<Floats<V>>(strip.errors + at(i, v)) * share;
        }
      }
      for (int v = 0; v < kRoundingVectors; ++v) {
        const auto weight = load<Floats<V>>(strip.weight + at(j, v));
        const auto step = load<Floats<V>>(strip.steps + at(j, v));
        const Floats<V> code = nearest_int4<V>((weight + carried[v]) / step);
        store(strip.codes + at(j, v), code);
        store(strip.errors + at(j, v), weight - code * step);
      }
    }
  }
}

}  // namespace narrowbit::cpu
