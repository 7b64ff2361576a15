// From the range of a group of values to its scale, and from a value to its code. This is the
// definition that every vectorised quantizer must match bit for bit.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/arithmetic.hpp"
#include "formats/codes.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

struct Coding {
  float scale = 1;
  float factor = 1;  // the scale if `divides`, else its reciprocal
  std::int32_t zero_point = 0;
  bool divides = true;
};

struct ScaleFormula {
  float max_code = Int8::kMax;
  float min_amax = 0;
  bool power_of_two = false;
};

// A scale of 0 gives codes of 0, not the NaN of 0 / 0.
NARROWBIT_INLINE Coding dividing_coding(float scale) { return {scale, scale, 0, scale != 0}; }

NARROWBIT_INLINE Coding reciprocal_coding(float scale, std::int32_t zero_point) {
  const float factor = scale == 0 ? 0.0F : clamped(1.0F / scale, -kMaxFloat, kMaxFloat);
  return {scale, factor, zero_point, false};
}

// An `amax` that is not finite gives a scale that is not finite.
NARROWBIT_INLINE Coding symmetric_coding(float amax, const ScaleFormula& formula) {
  if (is_nan(amax)) return dividing_coding(quiet_nan());
  float scale = larger(amax, formula.min_amax) / formula.max_code;
  if (formula.power_of_two) scale = float_from_bits((bits_of(scale) + 0x7FFFFF) & kInfinityBits);
  return dividing_coding(scale == 0 ? 1.0F : scale);
}

// `low` and `high` matter only where `amax` is finite.
NARROWBIT_INLINE Coding asymmetric_coding(float amax, float low, float high) {
  if (!is_finite(amax)) return reciprocal_coding(quiet_nan(), 0);
  float scale = (high - low) / 255.0F;
  if (scale == 0) {  // a constant row
    low = smaller(low, 0.0F);
    scale = (larger(high, 0.0F) - low) / 255.0F;
  }
  if (scale == 0) return reciprocal_coding(1, 0);
  // A row that is nearly constant and far from 0 would need a zero point beyond int32.
  constexpr float kMaxZeroPoint = 0x1p30F;
  scale = larger(scale, amax / kMaxZeroPoint);
  return reciprocal_coding(scale, static_cast<std::int32_t>(rintf(-128.0F - low / scale)));
}

NARROWBIT_INLINE std::uint8_t encode_value(float value, const Coding& coding, DType code_dtype,
                                           bool truncates) {
  const float quotient = coding.divides ? value / coding.factor : value * coding.factor;
  if (code_dtype == DType::Float8E4M3) return Fp8::encode(quotient);
  if (code_dtype == DType::Float8E4M3Fnuz) return Fp8Fnuz::encode(quotient);
  const float whole = truncates ? truncf(quotient) : rintf(quotient);
  return Int8::encode(whole + static_cast<float>(coding.zero_point));
}

}  // namespace narrowbit
