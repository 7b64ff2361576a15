// Decodes fp8 with the processor's fp16 conversion, which handles subnormals at full speed.
#pragma once

#include "formats/arithmetic.hpp"

namespace narrowbit::cpu {

// From fp8 codes, sign-extended to unsigned 16-bit lanes, to the fp16 bits of their values divided
// by kFp8LoadDivisor.
template <class Halves>
NARROWBIT_INLINE Halves fp8_as_fp16(Halves codes) {
  // The sign is now in bit 15, and a copy of it in bit 14, the top of fp16's exponent.
  const Halves shifted = codes << 7;
  // Adding one to the magnitude flips bit 14 only for NaN. So this leaves that bit set for NaN,
  // which completes fp16's NaN, and clear for every number.
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

}  // namespace narrowbit::cpu
