// Scalar building blocks that mean the same on host and device. The build turns off FMA contraction
// and fast-math, so each written operation is one IEEE operation.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// Forced inlining also keeps the linker from picking a copy compiled for a wider instruction set.
#ifdef __CUDACC__
#define NARROWBIT_INLINE __host__ __device__ __forceinline__
#else
#define NARROWBIT_INLINE __attribute__((always_inline)) inline
#endif

namespace narrowbit {

inline constexpr float kMaxFloat = 3.402823466e+38F;
inline constexpr std::uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr std::uint32_t kInfinityBits = 0x7F800000;

NARROWBIT_INLINE std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

NARROWBIT_INLINE float float_from_bits(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

NARROWBIT_INLINE float quiet_nan() { return float_from_bits(0x7FC00000); }
NARROWBIT_INLINE float minus_infinity() { return float_from_bits(0xFF800000); }

// Magnitudes order like their bits, with NaN above infinity, so an integer maximum keeps NaN.
NARROWBIT_INLINE std::uint32_t magnitude_bits(float value) {
  return bits_of(value) & kMagnitudeMask;
}

NARROWBIT_INLINE bool is_nan(float value) { return magnitude_bits(value) > kInfinityBits; }
NARROWBIT_INLINE bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }

template <class T>
NARROWBIT_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
NARROWBIT_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// NaN passes through.
template <class T>
NARROWBIT_INLINE constexpr T clamped(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

NARROWBIT_INLINE constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) {
  return a / b + (a % b != 0 ? 1 : 0);
}

NARROWBIT_INLINE constexpr std::int64_t round_up(std::int64_t a, std::int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace narrowbit
