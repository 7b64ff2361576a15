// Rounding between fp32 and narrower binary floats, on magnitudes. Signs and specials are the
// caller's, since that is where the formats differ.
#pragma once

#include <cstdint>

#include "formats/arithmetic.hpp"

namespace narrowbit {

template <int MantissaBits, int Bias>
struct Minifloat {
  static constexpr int kDroppedBits = 23 - MantissaBits;
  static constexpr std::uint32_t kRebias = std::uint32_t{127 - Bias} << 23;
  static constexpr std::uint32_t kSmallestNormalBits = kRebias + (1U << 23);
  // The fp32 number whose last place is this format's subnormal step.
  static constexpr std::uint32_t kSubnormalAnchorBits =
      kSmallestNormalBits + (std::uint32_t{kDroppedBits} << 23);

  // Rounds to nearest even. The magnitude must not round beyond the format's exponent range.
  NARROWBIT_INLINE static std::uint32_t encode(std::uint32_t magnitude) {
    if (magnitude < kSmallestNormalBits) {
      return bits_of(float_from_bits(magnitude) + float_from_bits(kSubnormalAnchorBits)) -
             kSubnormalAnchorBits;
    }
    const std::uint32_t half_step = (1U << (kDroppedBits - 1)) - 1;
    return (magnitude - kRebias + half_step + ((magnitude >> kDroppedBits) & 1)) >> kDroppedBits;
  }

  NARROWBIT_INLINE static float decode(std::uint32_t code) {
    if (code < (1U << MantissaBits)) {
      return float_from_bits(kSubnormalAnchorBits + code) - float_from_bits(kSubnormalAnchorBits);
    }
    return float_from_bits((code << kDroppedBits) + kRebias);
  }
};

}  // namespace narrowbit
