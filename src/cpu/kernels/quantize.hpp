// The two passes of a quantizer. kernels/table.hpp has their contracts.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/simd/codecs.hpp"
#include "formats/coding.hpp"

namespace narrowbit::cpu {

template <class V>
std::uint32_t smooth(const void* source, DType dtype, const float* smoothing, std::int64_t count,
                     float* buffer) {
  constexpr int kStep = 2 * V::kLanes;
  return dispatch_float(dtype, [=](auto format) {
    Ints<V> amax{};
    load_row<V>(format, source, count, [=, &amax](std::int64_t i, FloatPair<V> values) {
      if (smoothing != nullptr) {
        const FloatPair<V> factors =
            i + kStep <= count
                ? load_pair<V>(Float32{}, smoothing + i)
                : load_pair<V>(Float32{},
                               ZeroPadded<float, kStep>(smoothing + i, count - i).elements);
        values = {values.low * factors.low, values.high * factors.high};
      }
      store(buffer + i, values.low);
      store(buffer + i + V::kLanes, values.high);
      amax = lane_max(amax, lane_max(magnitudes<V>(values.low), magnitudes<V>(values.high)));
    });
    return static_cast<std::uint32_t>(largest_lane<V>(amax));
  });
}

template <class V>
void extend_bounds(const float* buffer, std::int64_t count, RowRange& range) {
  auto lows = splat<Floats<V>>(range.low);
  auto highs = splat<Floats<V>>(range.high);
  std::int64_t i = 0;
  for (; i + 2 * V::kLanes <= count; i += 2 * V::kLanes) {
    const FloatPair<V> values = load_pair<V>(Float32{}, buffer + i);
    lows = lane_min(lows, lane_min(values.low, values.high));
    highs = lane_max(highs, lane_max(values.low, values.high));
  }
  float low = range.low;
  float high = range.high;
  for (int lane = 0; lane < V::kLanes; ++lane) {
    low = smaller<float>(low, lows[lane]);
    high = larger<float>(high, highs[lane]);
  }
  for (; i < count; ++i) {
    low = smaller(low, buffer[i]);
    high = larger(high, buffer[i]);
  }
  range.low = low;
  range.high = high;
}

// `code_of` takes a vector of quotients to their codes.
template <class V, bool Divides, class CodeOf>
void encode_quotients(const float* buffer, std::int64_t count, float factor, std::uint8_t* codes,
                      CodeOf code_of) {
  constexpr int kStep = 4 * V::kLanes;
  for (std::int64_t i = 0; i < count; i += kStep) {
    const auto at = [&](int vector) {
      const auto values = load<Floats<V>>(buffer + i + vector * V::kLanes);
      return code_of(Divides ? values / factor : values * factor);
    };
    const Bits<V> bytes = V::narrow_to_int8(at(0), at(1), at(2), at(3));
    if (i + kStep <= count) {
      store(codes + i, bytes);
    } else {
      std::uint8_t last[kStep];
      store(last, bytes);
      std::memcpy(codes + i, last, count - i);
    }
  }
}

template <class V>
void encode(const float* buffer, std::int64_t count, const Coding& coding, DType dtype,
            bool truncates, std::uint8_t* codes) {
  const auto encode_with = [&](auto code_of) {
    if (coding.divides) {
      encode_quotients<V, true>(buffer, count, coding.factor, codes, code_of);
    } else {
      encode_quotients<V, false>(buffer, count, coding.factor, codes, code_of);
    }
  };
  const auto zero_point = static_cast<float>(coding.zero_point);
  if (dtype == DType::Float8E4M3) {
    encode_with([](Floats<V> quotients) { return encode_fp8<V, Fp8>(quotients); });
  } else if (dtype == DType::Float8E4M3Fnuz) {
    encode_with([](Floats<V> quotients) { return encode_fp8<V, Fp8Fnuz>(quotients); });
  } else if (truncates) {
    encode_with([=](Floats<V> quotients) {
      return encode_int8<V>(V::round_toward_zero(quotients) + zero_point);
    });
  } else {
    encode_with([=](Floats<V> quotients) {
      return encode_int8<V>(V::round_to_even(quotients) + zero_point);
    });
  }
}

}  // namespace narrowbit::cpu
