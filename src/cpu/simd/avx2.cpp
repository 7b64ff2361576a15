// AVX2 with FMA and F16C. portable.cpp says what each member does.
#include <immintrin.h>

#include <cstdint>

#include "cpu/kernels/instantiate.hpp"
#include "cpu/simd/fp8_as_fp16.hpp"

namespace narrowbit::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = std::int32_t __attribute__((vector_size(32)));
  using Bits = std::uint32_t __attribute__((vector_size(32)));
  using Halves = std::uint16_t __attribute__((vector_size(32)));
  using StagedFp8 = Fp8AsFp16<Avx2>;

  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  static constexpr int kTileColumns = 6;  // 12 sums, 2 activations, a weight and a product
  // Codes are widened to 16 bits, because the byte instruction, vpmaddubsw, saturates.
  static constexpr int kCodesPerWord = 2;
  static constexpr int kWeightOffset = 0;

  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats fused_multiply_add(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }

  static Floats clamp(Floats values, float low, float high) {
    return _mm256_min_ps(_mm256_max_ps(values, _mm256_set1_ps(low)), _mm256_set1_ps(high));
  }

  static Floats round_to_even(Floats values) {
    return _mm256_round_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  }

  static Floats round_toward_zero(Floats values) {
    return _mm256_round_ps(values, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
  }

  static Ints load_int8(const std::uint8_t* source) {
    return reinterpret_cast<Ints>(
        _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(source))));
  }

  static Bits load_uint16(const std::uint16_t* source) {
    return bits(_mm256_cvtepu16_epi32(load_half(source)));
  }

  static Floats load_float16(const std::uint16_t* source) {
    return _mm256_cvtph_ps(load_half(source));
  }

  static Halves load_int8_halves(const std::uint8_t* source) {
    return reinterpret_cast<Halves>(_mm256_cvtepi8_epi16(load_half(source)));
  }

  template <int Size>
  static Floats look_up(const float* table, Ints indices) {
    const Floats low = _mm256_permutevar8x32_ps(load<Floats>(table), raw(indices));
    if constexpr (Size <= kLanes) return low;
    const Floats high = _mm256_permutevar8x32_ps(load<Floats>(table + kLanes), raw(indices));
    return _mm256_blendv_ps(low, high,
                            reinterpret_cast<Floats>(reinterpret_cast<Bits>(indices) << 28));
  }

  // Plain loads, as the gather instruction is slow on many processors.
  static Floats look_up_bytes(const float* table, const std::uint8_t* at) {
    return Floats{table[at[0]], table[at[1]], table[at[2]], table[at[3]],
                  table[at[4]], table[at[5]], table[at[6]], table[at[7]]};
  }

  static Ints load_code_words(const std::uint8_t* codes) {
    return splat<Ints>(load<std::int32_t>(codes));
  }

  // Looks up one byte of 32 entries at a time, which takes fewer instructions than `look_up`.
  template <class Format>
  class BytePlanes {
   public:
    static constexpr bool kPairs = false;

    explicit BytePlanes(const FourBitTable& table) {
      std::uint8_t planes[kBytes][32];
      for (int i = 0; i < 32; ++i) {
        const auto entry = Format::encode(table.at[i % 16]);
        for (int byte = 0; byte < kBytes; ++byte) {
          planes[byte][i] = reinterpret_cast<const std::uint8_t*>(&entry)[byte];
        }
      }
      std::memcpy(planes_, planes, sizeof planes);
    }

    static constexpr int half_byte(int vector, int lane) {
      const int byte =
          kBytes == 4 ? vector % 4 * 4 + lane : vector % 4 / 2 * 8 + 2 * lane + vector % 2;
      return 2 * byte + vector / 4;
    }

    NARROWBIT_INLINE void decode(const std::uint8_t* codes, Floats (&out)[kCodesPerLane]) const {
      const auto words = load<Bits>(codes);
      decode_bytes(raw(words & 0x0F0F0F0F), out);
      decode_bytes(raw(words >> 4 & 0x0F0F0F0F), out + 4);
    }

   private:
    static constexpr int kBytes = sizeof(typename Format::Storage);

    NARROWBIT_INLINE void decode_bytes(__m256i indices, Floats* out) const {
      __m256i halves[kBytes / 2][2];
      for (int i = 0; i < kBytes / 2; ++i) {
        const __m256i low = _mm256_shuffle_epi8(planes_[2 * i], indices);
        const __m256i high = _mm256_shuffle_epi8(planes_[2 * i + 1], indices);
        halves[i][0] = _mm256_unpacklo_epi8(low, high);
        halves[i][1] = _mm256_unpackhi_epi8(low, high);
      }
      for (int i = 0; i < 2; ++i, out += 2) {
        if constexpr (kBytes == 4) {
          out[0] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(halves[0][i], halves[1][i]));
          out[1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(halves[0][i], halves[1][i]));
        } else {
          out[0] = reinterpret_cast<Floats>(bits(halves[0][i]) << 16);
          out[1] = reinterpret_cast<Floats>(bits(halves[0][i]) & 0xFFFF0000);
        }
      }
    }

    __m256i planes_[kBytes];
  };

  using CodeTable = BytePlanes<Float32>;
  using BFloat16CodeTable = BytePlanes<BFloat16>;

  static void store_uint16(std::uint16_t* out, Bits values) {
    store(out, _mm_packus_epi32(_mm256_castsi256_si128(raw(values)),
                                _mm256_extracti128_si256(raw(values), 1)));
  }

  static void store_float16(std::uint16_t* out, Floats values) {
    store(out, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  static Bits narrow_to_int8(Ints a, Ints b, Ints c, Ints d) {
    // Packing works within each 128 bits; the permutation restores the order.
    const __m256i packed =
        _mm256_packs_epi16(_mm256_packs_epi32(raw(a), raw(b)), _mm256_packs_epi32(raw(c), raw(d)));
    return bits(_mm256_permutevar8x32_epi32(packed, raw(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
  }

  static Bits load_quads(const Word* source, std::int64_t stride) {
    return bits(_mm256_set_m128i(load_half(source + stride), load_half(source)));
  }

  static Bits zip_low(Bits a, Bits b) { return bits(_mm256_unpacklo_epi32(raw(a), raw(b))); }
  static Bits zip_high(Bits a, Bits b) { return bits(_mm256_unpackhi_epi32(raw(a), raw(b))); }

  static Bits load_activation_words(const std::uint8_t* codes) {
    return reinterpret_cast<Bits>(load_int8_halves(codes));
  }

  static Bits load_weight_words(const std::uint8_t* codes) { return load_activation_words(codes); }

  static Bits add_dot(Bits sums, Bits weights, Bits a) {
    sums += bits(_mm256_madd_epi16(raw(weights), raw(a)));
    asm("" : "+x"(sums));  // or GCC regroups the additions of a loop and runs out of registers
    return sums;
  }

 private:
  template <class Vector>
  static __m256i raw(Vector vector) {
    return reinterpret_cast<__m256i>(vector);
  }

  static Bits bits(__m256i vector) { return reinterpret_cast<Bits>(vector); }

  static __m128i load_half(const void* source) {
    return _mm_loadu_si128(static_cast<const __m128i*>(source));
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = instantiate_kernels<Avx2>();

}  // namespace narrowbit::cpu
