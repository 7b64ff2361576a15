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

  template <int Size>
  static Floats look_up(const float* table, Ints indices) {
    return _mm512_permutexvar_ps(raw(indices), load<Floats>(table));
  }

  // A tree of permutations, which is faster than 16 loads.
  static Floats look_up_bytes(const float* table, const std::uint8_t* at) {
    const Ints indices = load_int8(at);
    Floats parts[8];
#pragma GCC unroll 8
    for (Floats& part : parts) {
      part =
          _mm512_permutex2var_ps(load<Floats>(table), raw(indices), load<Floats>(table + kLanes));
      table += std::int64_t{2} * kLanes;
    }
#pragma GCC unroll 3
    for (int half = 4; half > 0; half /= 2) {
      const __mmask16 upper = _mm512_test_epi32_mask(raw(indices), _mm512_set1_epi32(32 * half));
#pragma GCC unroll 4
      for (int i = 0; i < half; ++i)
        parts[i] = _mm512_mask_blend_ps(upper, parts[i], parts[half + i]);
    }
    return parts[0];
  }

  static Ints load_code_words(const std::uint8_t* codes) {
    const __m512i first = _mm512_set1_epi32(load<std::int32_t>(codes));
    return reinterpret_cast<Ints>(
        _mm512_mask_set1_epi32(first, 0xFF00, load<std::int32_t>(codes + 4)));
  }

  class CodeTable {
   public:
    static constexpr bool kPairs = false;

    explicit CodeTable(const FourBitTable& table) : entries_(load<Floats>(table.at)) {}

    static constexpr int half_byte(int vector, int lane) { return kCodesPerLane * lane + vector; }

    NARROWBIT_INLINE void decode(const std::uint8_t* codes, Floats (&out)[kCodesPerLane]) const {
      const auto words = load<Bits>(codes);
#pragma GCC unroll 8
      for (int i = 0; i < kCodesPerLane; ++i) {
        out[i] = _mm512_permutexvar_ps(raw(words >> (4 * i)), entries_);
      }
    }

   private:
    Floats entries_;
  };

  class BFloat16CodeTable {
   public:
    static constexpr bool kPairs = true;

    // Twice, since the permutation reads a fifth bit.
    explicit BFloat16CodeTable(const FourBitTable& table) {
      for (int i = 0; i < 32; ++i) entries_[i] = BFloat16::encode(table.at[i % 16]);
    }

    static constexpr int half_byte(int vector, int lane) {
      return CodeTable::half_byte(vector, lane);
    }

    NARROWBIT_INLINE void decode(const std::uint8_t* codes,
                                 Floats (&out)[kCodesPerLane / 2]) const {
      const auto words = load<Bits>(codes);
#pragma GCC unroll 4
      for (int i = 0; i < kCodesPerLane / 2; ++i) {
        out[i] =
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(raw(words >> (4 * i)), raw(entries_)));
      }
    }

    // In assembly, so that the compiler is never told that it may use AVX512-BF16 elsewhere.
    NARROWBIT_INLINE static Floats add_dot(Floats sums, Floats weights, Floats a) {
      asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(a));
      return sums;
    }

   private:
    Halves entries_{};
  };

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
