#include "support/reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

namespace narrowbit::test {
namespace {

// A narrow float format as the ascending list of its magnitudes, indexed by code.
struct Format {
  std::uint32_t sign_bit;
  std::uint32_t nan;
  bool has_infinity;  // if so, it has the last code of the list
  std::vector<double> magnitudes;

  Format(int bits, int mantissa_bits, int bias, std::uint32_t codes, std::uint32_t nan_code)
      : sign_bit(1U << (bits - 1)), nan(nan_code), has_infinity(bits == 16) {
    for (std::uint32_t code = 0; code < codes; ++code) {
      const int exponent = static_cast<int>(code >> mantissa_bits);
      const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
      magnitudes.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                         : std::ldexp(1 + fraction, exponent - bias));
    }
  }

  [[nodiscard]] double decode(std::uint32_t bits) const {
    const std::uint32_t code = bits & (sign_bit - 1);
    if (bits == nan || code >= magnitudes.size()) return std::nan("");
    const bool is_infinite = has_infinity && code + 1 == magnitudes.size();
    const double magnitude =
        is_infinite ? std::numeric_limits<double>::infinity() : magnitudes[code];
    return (bits & sign_bit) != 0 ? -magnitude : magnitude;
  }

  [[nodiscard]] std::uint32_t encode(double value) const {
    if (std::isnan(value)) return nan;
    const double magnitude = std::min(std::abs(value), magnitudes.back());
    auto code = static_cast<std::uint32_t>(
        std::lower_bound(magnitudes.begin(), magnitudes.end(), magnitude) - magnitudes.begin());
    if (code > 0) {
      const double middle = (magnitudes[code - 1] + magnitudes[code]) / 2;
      if (magnitude < middle || (magnitude == middle && code % 2 == 1)) --code;
    }
    const bool is_negative = std::signbit(value) && (code | sign_bit) != nan;
    return is_negative ? code | sign_bit : code;
  }
};

const Format& format_of(DType dtype) {
  static const Format float16(16, 10, 15, 0x7C01, 0x7FFF);
  static const Format bfloat16(16, 7, 127, 0x7F81, 0x7FFF);
  static const Format fp8(8, 3, 7, 0x7F, 0x7F);
  static const Format fp8_fnuz(8, 3, 8, 0x80, 0x80);
  if (dtype == DType::Float16) return float16;
  if (dtype == DType::BFloat16) return bfloat16;
  return dtype == DType::Float8E4M3 ? fp8 : fp8_fnuz;
}

}  // namespace

double decode(std::uint32_t bits, DType dtype) {
  if (dtype == DType::Float32) return std::bit_cast<float>(bits);
  if (dtype == DType::Int32) return static_cast<std::int32_t>(bits);
  if (dtype == DType::Int8) return static_cast<std::int8_t>(bits);
  if (dtype == DType::UInt8) return bits;
  return format_of(dtype).decode(bits);
}

std::uint32_t encode(double value, DType dtype) {
  if (dtype == DType::Float32) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  if (dtype == DType::Int32 || dtype == DType::UInt8) return static_cast<std::int32_t>(value);
  if (dtype != DType::Int8) return format_of(dtype).encode(value);
  if (std::isnan(value)) return 0;
  return static_cast<std::uint8_t>(std::lrint(std::clamp(value, -128.0, 127.0)));
}

float max_code(DType dtype) {
  if (dtype == DType::Int8) return 127;
  return dtype == DType::Float8E4M3 ? 448 : 240;
}

bool identical(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

}  // namespace narrowbit::test
