// The loops of the fused passes and of decoding. kernels/table.hpp has their contracts.
#pragma once

#include <cstdint>

#include "cpu/simd/vector.hpp"

namespace narrowbit::cpu {

// e^x for x <= 87, within 3e-7. It is 0 below -87, and NaN stays.
template <class V>
NARROWBIT_INLINE Floats<V> exponential(Floats<V> x) {
  constexpr float kBiasedShift = 0x1.8p23F + 127;  // leaves a whole number in the lowest bits
  constexpr float kInverseFactorials[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  const Floats<V> shifted = x * 1.442695041F + kBiasedShift;
  const Floats<V> whole = shifted - kBiasedShift;
  const Floats<V> rest = (x - whole * 0.693359375F) + whole * 2.12194440e-4F;  // ln 2 in two parts
  auto series = splat<Floats<V>>(1.0F / 720);
  for (const float term : kInverseFactorials) {
    series = V::multiply_add(series, rest, splat<Floats<V>>(term));
  }
  const auto power = reinterpret_cast<Floats<V>>(reinterpret_cast<Bits<V>>(shifted) << 23);
  return x < -87.0F ? Floats<V>{} : series * power;
}

template <class V>
void exponentiate(float* buffer, std::int64_t count, float shift) {
  for (std::int64_t i = 0; i < count; i += V::kLanes) {
    store(buffer + i, exponential<V>(load<Floats<V>>(buffer + i) - shift));
  }
}

template <class V>
void times_sigmoid(float* buffer, std::int64_t count, float linear, float cubic) {
  for (std::int64_t i = 0; i < count; i += V::kLanes) {
    const auto x = load<Floats<V>>(buffer + i);
    const Floats<V> exponent = -x * (linear + cubic * x * x);
    const Floats<V> result = x / (1.0F + exponential<V>(exponent));
    store(buffer + i, exponent > 87.0F ? x * 0.0F : result);
  }
}

template <class V>
void dot_rows(const float* rows, std::int64_t count, std::int64_t width, const float* vector,
              float* buffer) {
  for (std::int64_t row = 0; row < count; row += 4) {
    Floats<V> sums[4] = {};
    for (std::int64_t i = 0; i < width; i += V::kLanes) {
      const auto factors = load<Floats<V>>(vector + i);
      for (int own = 0; own < 4; ++own) {
        const float* source = rows + smaller(row + own, count - 1) * width;
        sums[own] = V::multiply_add(load<Floats<V>>(source + i), factors, sums[own]);
      }
    }
    store_lane_sums<V>(reinterpret_cast<std::uint32_t*>(buffer + row), 1, sums);
  }
}

template <class V>
void add_weighted_rows(const float* rows, std::int64_t count, std::int64_t width,
                       const float* weights, float* sums) {
  for (std::int64_t i = 0; i < width; i += V::kLanes) {
    Floats<V> partials[4] = {load<Floats<V>>(sums + i)};
    const auto add = [&](std::int64_t row, Floats<V>& partial) {
      partial = V::multiply_add(load<Floats<V>>(rows + row * width + i),
                                splat<Floats<V>>(weights[row]), partial);
    };
    std::int64_t row = 0;
    for (; row + 4 <= count; row += 4) {
      for (int own = 0; own < 4; ++own) add(row + own, partials[own]);
    }
    for (; row < count; ++row) add(row, partials[0]);
    store(sums + i, (partials[0] + partials[1]) + (partials[2] + partials[3]));
  }
}

}  // namespace narrowbit::cpu
