// Conversions of several values at once. They agree with src/formats.
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/codes.hpp"
#include "formats/floats.hpp"

namespace narrowbit::cuda::ptx {

__device__ inline float max_keeping_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Within 2 ulp, with subnormal results flushed to 0.
__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within 1 ulp, and flushed likewise.
__device__ inline float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The first value goes to the lowest bits, here and below.
__device__ inline std::uint32_t pack_codes(Int8, const float* values) {
  std::uint32_t high, word;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
      : "=r"(high)
      : "r"(__float2int_rn(values[3])), "r"(__float2int_rn(values[2])));
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;"
      : "=r"(word)
      : "r"(__float2int_rn(values[1])), "r"(__float2int_rn(values[0])), "r"(high));
  return word;
}

// Rounds, and clamps to 0 and 255.
__device__ inline std::uint32_t pack_bytes(const float* values) {
  std::uint32_t high, word;
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;"
      : "=r"(high)
      : "r"(__float2int_rn(values[3])), "r"(__float2int_rn(values[2])));
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;"
      : "=r"(word)
      : "r"(__float2int_rn(values[1])), "r"(__float2int_rn(values[0])), "r"(high));
  return word;
}

__device__ inline std::uint32_t pack_codes(Fp8, const float* values) {
#if __CUDA_ARCH__ >= 890
  std::uint32_t word;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return word;
#else
  std::uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= std::uint32_t{Fp8::encode(values[i])} << (8 * i);
  return word;
#endif
}

template <class Half>
__device__ std::uint32_t pack_pair(float low, float high) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<Half, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class Half>
__device__ float2 unpack_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<Half, Float16>) {
    return {Float16::decode(pair & 0xFFFF), Float16::decode(pair >> 16)};
  } else {
    return {float_from_bits(pair << 16), float_from_bits(pair & 0xFFFF0000)};
  }
}

// Two bf16 values that are the leading bits of two floats.
__device__ inline std::uint32_t leading_halves(float low, float high) {
  return __byte_perm(bits_of(low), bits_of(high), 0x7632);
}

template <class Half>
__device__ std::uint32_t fma_pair(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t result;
  if constexpr (std::is_same_v<Half, Float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// sm_80 has only the fused form for bf16.
template <class Half>
__device__ std::uint32_t multiply_pair(std::uint32_t a, std::uint32_t b) {
  return fma_pair<Half>(a, b, 0x80008000);
}

template <class Half>
__device__ std::uint32_t add_pair(std::uint32_t a, std::uint32_t b) {
  return fma_pair<Half>(a, std::is_same_v<Half, Float16> ? 0x3C003C00 : 0x3F803F80, b);
}

// In each half, the larger of `most` and the magnitude of `pair`. NaN is kept.
template <class Half>
__device__ std::uint32_t max_magnitude_pair(std::uint32_t most, std::uint32_t pair) {
  if constexpr (std::is_same_v<Half, Float16>) {
    asm("{ .reg .b32 m; abs.f16x2 m, %1; max.NaN.f16x2 %0, %0, m; }" : "+r"(most) : "r"(pair));
  } else {
    asm("{ .reg .b32 m; abs.bf16x2 m, %1; max.NaN.bf16x2 %0, %0, m; }" : "+r"(most) : "r"(pair));
  }
  return most;
}

// Written so that it becomes a modifier of the instruction that uses it.
__device__ inline std::uint32_t repeat_half(std::uint32_t pair, bool upper) {
  std::uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(upper ? high : low));
  return pair;
}

// Decodes codes 0 and 1 (or with `Upper` 2 and 3) of a word to a pair of 16-bit floats, exactly.
template <class Code, class Half, bool Upper>
__device__ std::uint32_t decode_pair(std::uint32_t word) {
  constexpr bool kToFloat16 = std::is_same_v<Half, Float16>;
  if constexpr (std::is_same_v<Code, Int8> && kToFloat16) {
    // 0x64xx is 1024 + xx, so the biased code gives 1152 + code.
    const std::uint32_t biased = __byte_perm(word ^ 0x80808080, 0x64, Upper ? 0x4342 : 0x4140);
    return fma_pair<Half>(biased, 0x3C003C00, 0xE480E480);
  } else if constexpr (std::is_same_v<Code, Int8>) {
    // 128 + the low seven bits, less 128, or less 256 where the sign bit is set.
    const std::uint32_t spread = __byte_perm(word, 0x43, Upper ? 0x4342 : 0x4140);
    return fma_pair<Half>(spread & 0xFF80FF80, 0xBF80BF80, spread & 0xFF7FFF7F);
  } else if constexpr (!kToFloat16) {
    const float2 values = unpack_pair<Float16>(decode_pair<Fp8, Float16, Upper>(word));
    return leading_halves(values.x, values.y);
  } else {
#if __CUDA_ARCH__ >= 890
    std::uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(pair)
        : "h"(static_cast<std::uint16_t>(Upper ? word >> 16 : word)));
    return pair;
#else
    // Shifted into fp16's fields, a code is 256 times too small. Only NaN carries into bit 15.
    const std::uint32_t spread = __byte_perm(word, 0, Upper ? 0x3424 : 0x1404);
    const std::uint32_t magnitude = spread & 0x7F007F00;
    const std::uint32_t nan = (magnitude + 0x01000100) & 0x80008000;
    return fma_pair<Half>((spread & 0x80008000) | ((magnitude | nan) >> 1), 0x5C005C00, 0x80008000);
#endif
  }
}

// The A operand of a 16x16 MMA, from four codes of row g and four of row g + 8.
template <class Code, class Half>
__device__ void decode_fragment(std::uint32_t top, std::uint32_t bottom,
                                std::uint32_t (&fragment)[4]) {
  fragment[0] = decode_pair<Code, Half, false>(top);
  fragment[1] = decode_pair<Code, Half, false>(bottom);
  fragment[2] = decode_pair<Code, Half, true>(top);
  fragment[3] = decode_pair<Code, Half, true>(bottom);
}

}  // namespace narrowbit::cuda::ptx
