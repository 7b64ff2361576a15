// Decodes fp8 with the processor's fp16 conversion, which handles subnormals at full speed.
#pragma once

#include <cstdint>

#include "cpu/simd/vector.hpp"

namespace narrowbit::cpu {

// Two vectors' worth of fp8 values, divided by kFp8LoadDivisor, as fp16.
template <class V>
struct Fp8AsFp16 {
  using Halves = typename V::Halves;

  Halves bits;

  NARROWBIT_INLINE void stage(const std::uint8_t* codes) {
    // The sign lands in bit 15, and a copy of it in bit 14, the top of fp16's exponent.
    const Halves shifted = V::load_int8_halves(codes) << 7;
    // Adding one to the magnitude flips bit 14 only for NaN. So this leaves that bit set for NaN,
    // which completes fp16's NaN, and clear for every number.
    bits = shifted ^ ((shifted + 0x80) & 0x4000);
    // Forces a trip through memory: converting from a register needs shuffles, which take longer.
    asm("" : "+m"(bits));
  }

  [[nodiscard]] NARROWBIT_INLINE FloatPair<V> widen() const {
    const auto* halves = reinterpret_cast<const std::uint16_t*>(&bits);
    return {V::load_float16(halves), V::load_float16(halves + V::kLanes)};
  }
};

}  // namespace narrowbit::cpu
