// 128-bit vectors without intrinsics, for any processor. This file also says what each member of an
// instruction set does.
#include <cmath>
#include <cstdint>

#include "cpu/kernels/instantiate.hpp"

namespace narrowbit::cpu {
namespace {

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = std::int32_t __attribute__((vector_size(16)));
  using Bits = std::uint32_t __attribute__((vector_size(16)));
  using Longs = std::uint64_t __attribute__((vector_size(16)));

  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 16;
  // Weight rows in a tile. Each takes two registers of sums, and a few must be left for operands.
  static constexpr int kTileColumns = 4;
  static constexpr int kCodesPerWord = 2;
  static constexpr int kWeightOffset = 0;

  // Rounds once or twice, whichever is faster.
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

  static Floats fused_multiply_add(Floats a, Floats b, Floats c) {
    for (int i = 0; i < kLanes; ++i) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
  }

  // NaN becomes some value within the bounds.
  static Floats clamp(Floats values, float low, float high) {
    return lane_min(lane_max(values, splat<Floats>(low)), splat<Floats>(high));
  }

  // The two roundings need not keep the sign of 0.
  static Floats round_to_even(Floats values) {
    const auto sign = reinterpret_cast<Ints>(values) ^ magnitudes<Portable>(values);
    const auto shifter = reinterpret_cast<Floats>(sign | kAllWholeBits);
    return magnitudes<Portable>(values) < kAllWholeBits ? (values + shifter) - shifter : values;
  }

  static Floats round_toward_zero(Floats values) {
    const Ints has_fraction = magnitudes<Portable>(values) < kAllWholeBits;
    const Ints whole = __builtin_convertvector(has_fraction ? values : Floats{}, Ints);
    return has_fraction ? to_floats<Portable>(whole) : values;
  }

  static Ints load_int8(const std::uint8_t* source) {
    const auto bytes = reinterpret_cast<Bytes>(Bits{load<std::uint32_t>(source)});
    const auto doubled = reinterpret_cast<Halves>(double_low_bytes(bytes));
    return reinterpret_cast<Ints>(Halves{doubled[0], doubled[0], doubled[1], doubled[1], doubled[2],
                                         doubled[2], doubled[3], doubled[3]}) >>
           24;
  }

  static Bits load_uint16(const std::uint16_t* source) {
    return Bits{source[0], source[1], source[2], source[3]};
  }

  static Floats load_float16(const std::uint16_t* source) {
    return Floats{Float16::decode(source[0]), Float16::decode(source[1]),
                  Float16::decode(source[2]), Float16::decode(source[3])};
  }

  // Decodes two vectors of fp8 codes in two steps, which run best with other work between them.
  struct StagedFp8 {
    const std::uint8_t* codes;

    void stage(const std::uint8_t* source) { codes = source; }

    // Values divided by kFp8LoadDivisor.
    [[nodiscard]] FloatPair<Portable> widen() const {
      return {divided_fp8(load_int8(codes)), divided_fp8(load_int8(codes + kLanes))};
    }
  };

  // Entries of a table of Size, up to 16, which has room for a vector. With 16 entries, only the
  // low four bits of an index count.
  template <int Size>
  static Floats look_up(const float* table, Ints indices) {
    indices &= Size - 1;
    return Floats{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
  }

  // The entries of a table of 256 for kLanes bytes.
  static Floats look_up_bytes(const float* table, const std::uint8_t* at) {
    return Floats{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
  }

  // Reads kLanes 4-bit codes. Lane i has its own at bit 4 * (i % 8), among others.
  static Ints load_code_words(const std::uint8_t* codes) {
    return splat<Ints>(std::int32_t{load<std::uint16_t>(codes)});
  }

  // Looks up all the 4-bit codes of a vector, in whatever order is fastest.
  class CodeTable {
   public:
    // If true, a lane holds two bf16, those of `vector` and `vector + 4`, for a member `add_dot`.
    static constexpr bool kPairs = false;

    explicit CodeTable(const FourBitTable& table) {
      for (int byte = 0; byte < 256; ++byte) {
        const float pair[] = {table.at[byte & 15], table.at[byte >> 4]};
        pairs_[byte] = load<std::uint64_t>(pair);
      }
    }

    // Which half byte of each 128 bits, low halves first, goes to `lane` of the same 128 bits.
    static constexpr int half_byte(int vector, int lane) { return 4 * vector + lane; }

    NARROWBIT_INLINE void decode(const std::uint8_t* codes, Floats (&out)[kCodesPerLane]) const {
#pragma GCC unroll 8
      for (Floats& vector : out) {
        vector = reinterpret_cast<Floats>(Longs{pairs_[codes[0]], pairs_[codes[1]]});
        codes += 2;
      }
    }

   private:
    std::uint64_t pairs_[256];
  };

  // The same, but it may round the table to bf16.
  using BFloat16CodeTable = CodeTable;

  // Each lane must fit.
  static void store_uint16(std::uint16_t* out, Bits values) {
    for (int i = 0; i < kLanes; ++i) out[i] = static_cast<std::uint16_t>(values[i]);
  }

  static void store_float16(std::uint16_t* out, Floats values) {
    for (int i = 0; i < kLanes; ++i) out[i] = Float16::encode(values[i]);
  }

  // The lanes of four vectors as bytes, in order. Each lane must fit.
  static Bits narrow_to_int8(Ints a, Ints b, Ints c, Ints d) {
    const Ints vectors[] = {a, b, c, d};
    std::int32_t lanes[4 * kLanes];
    std::memcpy(lanes, vectors, sizeof lanes);
    std::int8_t bytes[4 * kLanes];
    for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = static_cast<std::int8_t>(lanes[i]);
    return load<Bits>(bytes);
  }

  // Fills each 128 bits with four consecutive words, `stride` words after those of the last.
  static Bits load_quads(const Word* source, std::int64_t /*stride*/) { return load<Bits>(source); }

  // Interleave the low or the high words of each 128 bits.
  static Bits zip_low(Bits a, Bits b) { return Bits{a[0], b[0], a[1], b[1]}; }
  static Bits zip_high(Bits a, Bits b) { return Bits{a[2], b[2], a[3], b[3]}; }

  // A vector of words from kLanes * kCodesPerWord int8 codes. Weights gain kWeightOffset.
  static Bits load_activation_words(const std::uint8_t* codes) {
    const auto bytes = reinterpret_cast<Bytes>(Longs{load<std::uint64_t>(codes)});
    return reinterpret_cast<Bits>(reinterpret_cast<Halves>(double_low_bytes(bytes)) >> 8);
  }

  static Bits load_weight_words(const std::uint8_t* codes) { return load_activation_words(codes); }

  // Adds to each lane the dot product of the codes in its two words, modulo 2^32.
  static Bits add_dot(Bits sums, Bits weights, Bits a) {
    // A product of two codes fits in 16 bits. Unsigned, as a NaN's softmax weight can be any bits.
    using Wrapping = std::uint16_t __attribute__((vector_size(16)));
    const auto products =
        reinterpret_cast<Bits>(reinterpret_cast<Wrapping>(weights) * reinterpret_cast<Wrapping>(a));
    const Ints pairs =
        (reinterpret_cast<Ints>(products << 16) >> 16) + (reinterpret_cast<Ints>(products) >> 16);
    return sums + reinterpret_cast<Bits>(pairs);
  }

 private:
  using Bytes = std::int8_t __attribute__((vector_size(16)));
  using Halves = std::int16_t __attribute__((vector_size(16)));

  // 2^23: from here on every float is a whole number.
  static constexpr std::int32_t kAllWholeBits = 0x4B000000;

  // Repeating a byte and shifting it back down widens it in either byte order.
  static Bytes double_low_bytes(Bytes b) {
    return Bytes{b[0], b[0], b[1], b[1], b[2], b[2], b[3], b[3],
                 b[4], b[4], b[5], b[5], b[6], b[6], b[7], b[7]};
  }

  static Floats divided_fp8(Ints codes) {
    constexpr auto kRebias = static_cast<std::int32_t>(Float16::Magnitude::kRebias);
    constexpr float kSubnormalStep = 0x1p-9F / kFp8LoadDivisor;
    const Ints magnitude = codes & 0x7F;
    const Ints normal = (magnitude << Fp8::Magnitude::kDroppedBits) + kRebias;
    const auto subnormal = reinterpret_cast<Ints>(to_floats<Portable>(magnitude) * kSubnormalStep);
    const Ints sign = codes & INT32_MIN;
    const Ints nan = magnitude == std::int32_t{Fp8::kNan};  // all ones are a NaN too
    return reinterpret_cast<Floats>((magnitude < 8 ? subnormal : normal) | sign | nan);
  }
};

}  // namespace

constinit const Kernels kPortableKernels = instantiate_kernels<Portable>();

}  // namespace narrowbit::cpu
