// AVX-512 F, BW, VL and DQ with VNNI. portable.cpp says what each member does.

// GCC 12 warns about the undefined values that its own intrinsics pass to unused operands.
#ifndef __clang__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#ifndef __clang__
#pragma GCC diagnostic pop
#endif

#include <cstdint>

#include "cpu/kernels/instantiate.hpp"
#include "cpu/simd/fp8_as_fp16.hpp"

namespace narrowbit::cpu {
namespace {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = std::int32_t __attribute__((vector_size(64)));
  using Bits = std::uint32_t __attribute__((vector_size(64)));
  using Halves = std::uint16_t __attribute__((vector_size(64)));
  using StagedFp8 = Fp8AsFp16<Avx512>;

  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  static constexpr int kTileColumns = 12;  // 24 sums, 2 activations and a weight
  static constexpr int kCodesPerWord = 4;
  static constexpr int kWeightOffset = 128;  // vpdpbusd takes one operand unsigned

  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats fused_multiply_add(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }

  static Floats clamp(Floats values, float low, float high) {
    return _mm512_min_ps(_mm512_max_ps(values, _mm512_set1_ps(low)), _mm512_set1_ps(high));
  }

  static Floats round_to_even(Floats values) {
    return _mm512_roundscale_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  }

  static Floats round_toward_zero(Floats values) {
    return _mm512_roundscale_ps(values, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
  }

  static Ints load_int8(const std::uint8_t* source) {
    return reinterpret_cast<Ints>(_mm512_cvtepi8_epi32(load_quarter(source)));
  }

  static Bits load_uint16(const std::uint16_t* source) {
    return bits(_mm512_cvtepu16_epi32(load_half(source)));
  }

  static Floats load_float16(const std::uint16_t* source) {
    return _mm512_cvtph_ps(load_half(source));
  }

  static Halves load_int8_halves(const std::uint8_t* source) {
    return reinterpret_cast<Halves>(_mm512_cvtepi8_epi16(load_half(source)));
  }

  static void store_uint16(std::uint16_t* out, Bits values) {
    store(out, _mm512_cvtepi32_epi16(raw(values)));
  }

  static void store_float16(std::uint16_t* out, Floats values) {
    store(out, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  static Bits narrow_to_int8(Ints a, Ints b, Ints c, Ints d) {
    // Packing works within each 128 bits; the permutation restores the order.
    const __m512i packed =
        _mm512_packs_epi16(_mm512_packs_epi32(raw(a), raw(b)), _mm512_packs_epi32(raw(c), raw(d)));
    const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return bits(_mm512_permutexvar_epi32(raw(order), packed));
  }

  static Bits load_quads(const Word* source, std::int64_t stride) {
    __m512i quads = _mm512_castsi128_si512(load_quarter(source));
    quads = _mm512_inserti32x4(quads, load_quarter(source + stride), 1);
    quads = _mm512_inserti32x4(quads, load_quarter(source + 2 * stride), 2);
    return bits(_mm512_inserti32x4(quads, load_quarter(source + 3 * stride), 3));
  }

  static Bits zip_low(Bits a, Bits b) { return bits(_mm512_unpacklo_epi32(raw(a), raw(b))); }
  static Bits zip_high(Bits a, Bits b) { return bits(_mm512_unpackhi_epi32(raw(a), raw(b))); }

  static Bits load_activation_words(const std::uint8_t* codes) { return load<Bits>(codes); }

  // Flipping the sign bit adds 128.
  static Bits load_weight_words(const std::uint8_t* codes) {
    return load<Bits>(codes) ^ 0x80808080U;
  }

  static Bits add_dot(Bits sums, Bits weights, Bits a) {
    return bits(_mm512_dpbusd_epi32(raw(sums), raw(weights), raw(a)));
  }

 private:
  template <class Vector>
  static __m512i raw(Vector vector) {
    return reinterpret_cast<__m512i>(vector);
  }

  static Bits bits(__m512i vector) { return reinterpret_cast<Bits>(vector); }

  static __m256i load_half(const void* source) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(source));
  }

  static __m128i load_quarter(const void* source) {
    return _mm_loadu_si128(static_cast<const __m128i*>(source));
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels = instantiate_kernels<Avx512>();

}  // namespace narrowbit::cpu
