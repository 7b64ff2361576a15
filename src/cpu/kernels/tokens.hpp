// Kernels on a run of one head's tokens. kernels/table.hpp has their contracts.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/simd/codecs.hpp"
#include "problems/head_quantization.hpp"

namespace narrowbit::cpu {

template <class V>
std::uint32_t widen_tokens(const TokenRows& rows, const float* mean, float factor, float* buffer) {
  constexpr int kStep = 2 * V::kLanes;
  return dispatch_float(rows.dtype, [=](auto format) {
    const auto* source = static_cast<const typename decltype(format)::Storage*>(rows.data);
    constexpr std::int64_t kSize = sizeof *source;
    const std::int64_t width = token_width(rows.channels);
    Ints<V> amax{};
    for (std::int64_t token = 0; token < rows.tokens; ++token) {
      float* const out = buffer + token * width;
      prefetch_later_row(source + token * rows.stride, rows.stride * kSize, rows.channels * kSize);
      const auto keep = [&](std::int64_t i, Floats<V> values) {
        values = (values - load<Floats<V>>(mean + i)) * factor;
        store(out + i, values);
        amax = lane_max(amax, magnitudes<V>(values));
      };
      load_row<V>(format, source + token * rows.stride, rows.channels,
                  [&](std::int64_t i, FloatPair<V> values) {
                    keep(i, values.low);
                    keep(i + V::kLanes, values.high);
                  });
      for (std::int64_t i = round_up(rows.channels, kStep); i < width; i += V::kLanes)
        store(out + i, Floats<V>{});
    }
    return static_cast<std::uint32_t>(largest_lane<V>(amax));
  });
}

template <class V>
void summarize_channels(const TokenRows& rows, ChannelSummary& summary) {
  constexpr int kStep = 2 * V::kLanes;
  dispatch_float(rows.dtype, [rows, &summary](auto format) {
    using Storage = typename decltype(format)::Storage;
    constexpr std::int64_t kSize = sizeof(Storage);
    for (int channel = 0; channel < rows.channels; channel += kStep) {
      const Storage* source = static_cast<const Storage*>(rows.data) + channel;
      const auto infinity = splat<Floats<V>>(float_from_bits(kInfinityBits));
      Floats<V> shares[2] = {};
      Floats<V> lows[2] = {infinity, infinity};
      Floats<V> highs[2] = {-infinity, -infinity};
      const auto add = [&](int half, Floats<V> values) {
        shares[half] = V::multiply_add(values, splat<Floats<V>>(1.0F / kTokenRun), shares[half]);
        lows[half] = lane_min(lows[half], values);
        highs[half] = lane_max(highs[half], values);
      };
      const int count = smaller(kStep, rows.channels - channel);
      for (std::int64_t token = 0; token < rows.tokens; ++token) {
        const Storage* row = source + token * rows.stride;
        if (channel == 0) prefetch_later_row(row, rows.stride * kSize, rows.channels * kSize);
        const FloatPair<V> values =
            count == kStep ? load_pair<V>(format, row)
                           : load_pair<V>(format, ZeroPadded<Storage, kStep>(row, count).elements);
        add(0, values.low);
        add(1, values.high);
      }
      for (int half = 0; half < 2; ++half) {
        const int at = channel + half * V::kLanes;
        const Ints<V> has_nan = nan_mask<V>(shares[half]);
        store(summary.shares + at, shares[half]);
        store(summary.lows + at, has_nan ? shares[half] : lows[half]);
        store(summary.highs + at, has_nan ? shares[half] : highs[half]);
      }
    }
  });
}

template <class V>
void measure_tokens(const float* buffer, std::int64_t tokens, std::int64_t width,
                    const float* factors, float* amax) {
  for (std::int64_t token = 0; token < tokens; token += 4) {
    Bits<V> largest[4] = {};
    for (std::int64_t i = 0; i < width; i += V::kLanes) {
#pragma GCC unroll 4
      for (int row = 0; row < 4; ++row) {
        auto values = load<Floats<V>>(buffer + (token + row) * width + i);
        if (factors != nullptr) values *= load<Floats<V>>(factors + i);
        largest[row] = lane_max(largest[row], reinterpret_cast<Bits<V>>(magnitudes<V>(values)));
      }
    }
    transpose_quads<V>(largest);
    store(amax + token, largest_quad<V>(reinterpret_cast<Ints<V>>(lane_max(
                            lane_max(largest[0], largest[1]), lane_max(largest[2], largest[3])))));
  }
}

template <class V>
void divide_tokens(float* buffer, std::int64_t tokens, std::int64_t width, const float* scales) {
  for (std::int64_t token = 0; token < tokens; ++token, buffer += width) {
    const float factor = 1 / scales[token];
    for (std::int64_t i = 0; i < width; i += V::kLanes) {
      store(buffer + i, load<Floats<V>>(buffer + i) * factor);
    }
  }
}

// `token_at` says which token goes to a position, and `code_of` takes products to their codes.
template <class V, class TokenAt, class CodeOf>
void encode_quads(const float* buffer, std::int64_t tokens, int channels, const float* factors,
                  Word* quads, TokenAt token_at, CodeOf code_of) {
  const std::int64_t width = token_width(channels);
  for (std::int64_t position = 0; position < kTokenRun; position += 4, quads += width) {
    for (int channel = 0; channel < channels; channel += V::kLanes) {
      const auto factor = load<Floats<V>>(factors + channel);
      Bits<V> words{};
#pragma GCC unroll 4
      for (int byte = 0; byte < 4; ++byte) {
        const std::int64_t token = token_at(position + byte);
        if (token >= tokens) continue;
        const Ints<V> codes = code_of(load<Floats<V>>(buffer + token * width + channel) * factor);
        words |= (reinterpret_cast<Bits<V>>(codes) & 0xFF) << (8 * byte);
      }
      store(quads + channel, factor == 0 ? Bits<V>{} : words);
    }
  }
}

template <class V>
void encode_channels(const float* buffer, std::int64_t tokens, int channels, const float* factors,
                     DType dtype, Word* quads) {
  if (dtype == DType::Int8) {
    encode_quads<V>(
        buffer, tokens, channels, factors, quads, [](std::int64_t position) { return position; },
        [](Floats<V> products) { return encode_int8<V>(V::round_to_even(products)); });
  } else {
    encode_quads<V>(
        buffer, tokens, channels, factors, quads,
        // The shuffle rotates three bits, so doing it twice undoes it.
        [](std::int64_t position) { return shuffled_position(shuffled_position(position)); },
        [](Floats<V> products) { return encode_fp8<V, Fp8>(products); });
  }
}

}  // namespace narrowbit::cpu
