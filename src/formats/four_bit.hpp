// The 4-bit formats, and the 8-bit one that double quantization keeps their scales in.
// The NF4 and FP4 numbers are those of bitsandbytes (Dettmers et al. 2023), bit for bit.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "formats/arithmetic.hpp"
#include "formats/floats.hpp"
#include "narrowbit/four_bit.hpp"

namespace narrowbit {

inline constexpr std::int64_t kSmallestBlock = 32;
inline constexpr std::int64_t kLargestBlock = 4096;
inline constexpr std::int64_t kMxfp4Block = 32;
inline constexpr std::int64_t kNvfp4Block = 16;  // the one exception to kSmallestBlock

constexpr const char* format_name(FourBitFormat format) {
  constexpr const char* kNames[] = {"nf4", "fp4", "int4", "mxfp4", "nvfp4"};
  return kNames[static_cast<int>(format)];
}

// MXFP4's scale: 2^(byte - 127), or NaN for 255.
NARROWBIT_INLINE float decode_e8m0(std::uint8_t byte) {
  constexpr std::uint32_t kTopMantissaBit = 1U << 22;  // makes 0 a subnormal, and infinity a NaN
  const bool is_special = byte == 0 || byte == 255;
  return float_from_bits(std::uint32_t{byte} << 23 | (is_special ? kTopMantissaBit : 0));
}

struct FourBitTable {
  float at[16];
};

constexpr FourBitTable table_from_bits(const std::uint32_t (&bits)[16]) {
  return std::bit_cast<FourBitTable>(bits);
}

// What each code stands for, at a scale of 1.
constexpr FourBitTable code_values(FourBitFormat format) {
  switch (format) {
    case FourBitFormat::Nf4:
      return table_from_bits({0xBF800000, 0xBF3239B1, 0xBF066B30, 0xBECA32A0, 0xBE91A24D,
                              0xBE3D353F, 0xBDBA7871, 0x00000000, 0x3DA2FAFF, 0x3E24CAE3,
                              0x3E7C04DD, 0x3EAD033A, 0x3EE1A4B8, 0x3F1007AB, 0x3F3913B3,
                              0x3F800000});
    case FourBitFormat::Fp4:
      return table_from_bits({0x00000000, 0x3BAAAAAB, 0x3F2AAAAB, 0x3F800000, 0x3EAAAAAB,
                              0x3F000000, 0x3E2AAAAB, 0x3E800000, 0x80000000, 0xBBAAAAAB,
                              0xBF2AAAAB, 0xBF800000, 0xBEAAAAAB, 0xBF000000, 0xBE2AAAAB,
                              0xBE800000});
    case FourBitFormat::Mxfp4:
    case FourBitFormat::Nvfp4:
      return {{0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6}};
    default:
      return {{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}};
  }
}

// The ascending borders between NF4's values, or FP4's magnitudes, padded with infinity. Several
// are not the midpoints that fp32 arithmetic would give.
constexpr FourBitTable code_thresholds(FourBitFormat format) {
  constexpr std::uint32_t kNone = kInfinityBits;
  if (format == FourBitFormat::Nf4) {
    return table_from_bits({0xBF591CD9, 0xBF1C5270, 0xBEEB8480, 0xBEADEA76, 0xBE703CEC, 0xBE0D38BC,
                            0xBD3A7871, 0x3D22FAFF, 0x3DF64863, 0x3E5067E0, 0x3E9582D4, 0x3EC753F9,
                            0x3F006D03, 0x3F248DAF, 0x3F5C89D9, kNone});
  }
  return table_from_bits({0x3B2AAAB9, 0x3DB00000, 0x3E555555, 0x3E955555, 0x3ED55556, 0x3F155550,
                          0x3F555555, kNone, kNone, kNone, kNone, kNone, kNone, kNone, kNone,
                          kNone});
}

// How many of the first Count - 1 ascending `thresholds` lie strictly below `value`.
template <int Count>
NARROWBIT_INLINE int count_below(const float* thresholds, float value) {
  int count = 0;
  for (int step = Count / 2; step > 0; step /= 2) {
    count += step * static_cast<int>(thresholds[count + step - 1] < value);  // with no branch
  }
  return count;
}

// 0 where the reciprocal is not finite, so that a block of zeros gets the code of zero.
NARROWBIT_INLINE float reciprocal_or_zero(float amax) {
  const float reciprocal = 1.0F / amax;
  return is_finite(reciprocal) ? reciprocal : 0.0F;
}

// Each format turns a block's largest magnitude into its stored `scale`, that into an `operand`,
// and with it a value into a code.
struct TableFormat {
  static constexpr bool kHighFirst = true;
  NARROWBIT_INLINE static float scale(float amax, DType /*stored_as*/) { return amax; }
  NARROWBIT_INLINE static float operand(float scale) { return reciprocal_or_zero(scale); }
};

struct Nf4 : TableFormat {
  NARROWBIT_INLINE static unsigned encode(float value, float operand, const float* thresholds) {
    return count_below<16>(thresholds, value * operand);
  }
};

struct Fp4 : TableFormat {
  static constexpr unsigned kCodesByMagnitude = 0x32547610;

  NARROWBIT_INLINE static unsigned encode(float value, float operand, const float* thresholds) {
    const float unit = value * operand;
    const int rank = count_below<8>(thresholds, fabsf(unit));
    return (kCodesByMagnitude >> (4 * rank) & 7) | (unit < 0 ? 8 : 0);
  }
};

struct Int4 {
  static constexpr bool kHighFirst = false;

  NARROWBIT_INLINE static float scale(float amax, DType stored_as) {
    float scale = amax / 7.5F;
    if (stored_as == DType::Float16) scale = Float16::decode(Float16::encode(scale));
    if (stored_as == DType::BFloat16) scale = BFloat16::decode(BFloat16::encode(scale));
    return scale == 0 ? 1.0F : scale;
  }

  NARROWBIT_INLINE static float operand(float scale) { return scale; }

  NARROWBIT_INLINE static unsigned encode(float value, float operand, const float* /*thresholds*/) {
    const float quotient = value / operand;
    return is_nan(quotient) ? 8 : static_cast<int>(rintf(clamped(quotient, -8.0F, 7.0F))) + 8;
  }
};

// For the formats that can be quantized to.
template <class Body>
decltype(auto) dispatch_four_bit(FourBitFormat format, Body&& body) {
  switch (format) {
    case FourBitFormat::Nf4:
      return body(Nf4{});
    case FourBitFormat::Fp4:
      return body(Fp4{});
    default:
      return body(Int4{});
  }
}

inline constexpr int kNestedCodes = 256;
inline constexpr int kNestedBlockSize = 256;

struct NestedTable {
  float at[kNestedCodes];
};

// 0, 1 and 127 magnitudes of either sign: for e up to 6, the centres of 2^e equal parts of
// [0.1, 1], times 10^(e - 6). Edges are formed in double, which rounds them once, as an FMA would.
constexpr NestedTable nested_table() {
  constexpr float kPowers[] = {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F};
  NestedTable table{};
  int rank = 0;
  for (int exponent = 0; exponent < 7; ++exponent) {
    const int parts = 1 << exponent;
    const double step = (1.0F - 0.1F) / static_cast<float>(parts);
    const auto edge = [&](int index) {
      return static_cast<float>(index < (parts + 1) / 2 ? step * index + 0.1F
                                                        : 1 - step * (parts - index));
    };
    for (int part = 0; part < parts; ++part, ++rank) {
      const float magnitude = (edge(part) + edge(part + 1)) / 2 * kPowers[exponent];
      table.at[128 + rank] = magnitude;
      table.at[126 - rank] = -magnitude;
    }
  }
  table.at[255] = 1;
  return table;
}

// The index of the entry of `table` that is nearest to `unit`. A tie takes the even one.
NARROWBIT_INLINE std::uint8_t encode_nested(float unit, const float* table) {
  const int above = larger(count_below<kNestedCodes>(table, unit), 1);
  const float border = (table[above - 1] + table[above]) * 0.5F;
  // With no branch, which a CPU would mispredict half of the time.
  const int is_tie = static_cast<int>(unit == border);
  return above - 1 + (static_cast<int>(unit > border) | (is_tie & ~above));
}

}  // namespace narrowbit
