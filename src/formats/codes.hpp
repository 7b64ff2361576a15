// The 8-bit formats. Encoding saturates and rounds to nearest even.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/arithmetic.hpp"
#include "formats/minifloat.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

struct Int8 {
  using Storage = std::uint8_t;
  static constexpr float kMax = 127;

  NARROWBIT_INLINE static float decode(Storage code) { return static_cast<std::int8_t>(code); }

  // NaN has no code and becomes 0.
  NARROWBIT_INLINE static Storage encode(float value) {
    if (is_nan(value)) return 0;
    return static_cast<Storage>(static_cast<int>(rintf(clamped(value, -128.0F, kMax))));
  }
};

struct Fp8 {
  using Storage = std::uint8_t;
  using Magnitude = Minifloat<3, 7>;
  static constexpr float kMax = 448;
  static constexpr Storage kNan = 0x7F;

  NARROWBIT_INLINE static float decode(Storage code) {
    if ((code & 0x7F) == kNan) return quiet_nan();
    return float_from_bits(bits_of(Magnitude::decode(code & 0x7FU)) | ((code & 0x80U) << 24));
  }

  NARROWBIT_INLINE static Storage encode(float value) {
    if (is_nan(value)) return kNan;
    const std::uint32_t code = Magnitude::encode(smaller(magnitude_bits(value), bits_of(kMax)));
    return static_cast<Storage>(code | ((bits_of(value) >> 24) & 0x80));
  }
};

struct Fp8Fnuz {
  using Storage = std::uint8_t;
  using Magnitude = Minifloat<3, 8>;
  static constexpr float kMax = 240;
  static constexpr Storage kNan = 0x80;  // where other formats have -0

  NARROWBIT_INLINE static float decode(Storage code) {
    if (code == kNan) return quiet_nan();
    return float_from_bits(bits_of(Magnitude::decode(code & 0x7FU)) | ((code & 0x80U) << 24));
  }

  NARROWBIT_INLINE static Storage encode(float value) {
    if (is_nan(value)) return kNan;
    const std::uint32_t code = Magnitude::encode(smaller(magnitude_bits(value), bits_of(kMax)));
    return code == 0 ? 0 : static_cast<Storage>(code | ((bits_of(value) >> 24) & 0x80));
  }
};

// Calls `body` with the format of `dtype`, which must be one of the three above.
template <class Body>
decltype(auto) dispatch_code(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::Float8E4M3:
      return body(Fp8{});
    case DType::Float8E4M3Fnuz:
      return body(Fp8Fnuz{});
    default:
      return body(Int8{});
  }
}

NARROWBIT_INLINE float decode_code(std::uint8_t code, DType dtype) {
  if (dtype == DType::Int8) return Int8::decode(code);
  return dtype == DType::Float8E4M3 ? Fp8::decode(code) : Fp8Fnuz::decode(code);
}

}  // namespace narrowbit
