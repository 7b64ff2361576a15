// From floats to 4-bit codes: formats/four_bit.hpp on vectors. kernels/table.hpp has the contract.
#pragma once

#include <cstdint>

#include "cpu/kernels/convert.hpp"
#include "cpu/kernels/table.hpp"
#include "problems/four_bit.hpp"

namespace narrowbit::cpu {

// count_below as a binary search, with the thresholds of each level in a table of their own.
template <class V, int Levels>
struct ThresholdSearch {
  float levels[Levels][16] = {};

  NARROWBIT_INLINE explicit ThresholdSearch(const FourBitTable& thresholds) {
    for (int level = 0; level < Levels; ++level) {
      const int step = 1 << (Levels - 1 - level);
      for (int i = 0; i < 1 << level; ++i) levels[level][i] = thresholds.at[(2 * i + 1) * step - 1];
    }
  }

  [[nodiscard]] NARROWBIT_INLINE Ints<V> count_below(Floats<V> values) const {
    Ints<V> count = -(levels[0][0] < values);
#pragma GCC unroll 4
    for (int level = 1; level < Levels; ++level) {
      count += count - (V::template look_up<8>(levels[level], count) < values);
    }
    return count;
  }
};

// Each returns a function from values and their block's operand to codes.

template <class V>
NARROWBIT_INLINE auto vector_encoder(Nf4 /*format*/, const FourBitTable& thresholds) {
  return [search = ThresholdSearch<V, 4>(thresholds)](Floats<V> values, float operand) {
    return search.count_below(values * operand);
  };
}

template <class V>
NARROWBIT_INLINE auto vector_encoder(Fp4 /*format*/, const FourBitTable& thresholds) {
  return [search = ThresholdSearch<V, 3>(thresholds)](Floats<V> values, float operand) {
    const Floats<V> units = values * operand;
    const Ints<V> rank = search.count_below(reinterpret_cast<Floats<V>>(magnitudes<V>(units)));
    const auto codes = splat<Ints<V>>(static_cast<std::int32_t>(Fp4::kCodesByMagnitude));
    return (codes >> (4 * rank) & 7) | ((units < 0) & 8);
  };
}

template <class V>
NARROWBIT_INLINE auto vector_encoder(Int4 /*format*/, const FourBitTable& /*thresholds*/) {
  return [](Floats<V> values, float operand) {
    const Floats<V> quotients = values / operand;
    const Floats<V> whole = V::round_to_even(V::clamp(quotients, -8.0F, 7.0F));
    return (__builtin_convertvector(whole, Ints<V>) & ~nan_mask<V>(quotients)) + 8;
  };
}

// Reads `count` values from a buffer that holds zeros after them.
template <class V, class Format>
void encode_blocks(const FourBitQuantization& problem, std::int64_t first, std::int64_t count,
                   const float* buffer) {
  constexpr int kStep = 4 * V::kLanes;
  const int shift = problem.block_shift;
  const std::int64_t padded = round_up(count, kChunk);
  float operands[kLargestBlock / kUnit];
  for (std::int64_t block = 0; block << shift < padded; ++block) {
    Ints<V> amax{};
    const std::int64_t end = smaller((block + 1) << shift, padded);
    for (std::int64_t i = block << shift; i < end; i += V::kLanes) {
      amax = lane_max(amax, magnitudes<V>(load<Floats<V>>(buffer + i)));
    }
    const float scale = Format::scale(float_from_bits(largest_lane<V>(amax)), problem.scale_dtype);
    operands[block] = Format::operand(scale);
    if (block << shift < count) {
      store_float(problem.scales, problem.scale_dtype, (first >> shift) + block, scale);
    }
  }

  const auto encode = vector_encoder<V>(Format{}, problem.thresholds);
  std::uint8_t* const codes = problem.codes + first / 2;
  const int input_bytes = problem.input_dtype == DType::Float32 ? 4 : 2;
  const char* const next = static_cast<const char*>(problem.input) + (first + count) * input_bytes;
  for (std::int64_t i = 0; i < count; i += kStep) {
    // Memory would otherwise idle until the next run is read.
    for (int line = 0; line < kStep * input_bytes; line += kChunk) {
      __builtin_prefetch(next + i * input_bytes + line, 0, 2);
    }
    const auto at = [&](int vector) {
      const std::int64_t index = i + vector * V::kLanes;
      return encode(load<Floats<V>>(buffer + index), operands[index >> shift]);
    };
    const Bits<V> bytes = V::narrow_to_int8(at(0), at(1), at(2), at(3));
    // Bytes 0 and 2 of each lane each take in their neighbour.
    const Bits<V> pairs = Format::kHighFirst ? bytes << 4 | bytes >> 8 : bytes | bytes >> 4;
    std::uint16_t packed[V::kLanes];
    V::store_uint16(packed, (pairs & 0xFF) | (pairs >> 8 & 0xFF00));
    if (i + kStep <= count) {
      std::memcpy(codes + i / 2, packed, sizeof packed);
    } else {
      std::memcpy(codes + i / 2, packed, ceil_div(count - i, 2));
    }
  }
}

template <class V>
void encode_4bit(const FourBitQuantization& problem, std::int64_t first, std::int64_t count) {
  alignas(64) float buffer[kLargestBlock];
  decode_from<V>(problem.input, problem.input_dtype, first, count, buffer);
  std::memset(buffer + count, 0, (round_up(count, kChunk) - count) * sizeof(float));
  dispatch_four_bit(problem.format, [&](auto format) {
    encode_blocks<V, decltype(format)>(problem, first, count, buffer);
  });
}

}  // namespace narrowbit::cpu
