// The number formats, written from their definitions and sharing no code with the library.
#pragma once

#include <cstdint>

#include "narrowbit/tensor.hpp"

namespace narrowbit::test {

inline constexpr DType kFloatTypes[] = {DType::Float32, DType::Float16, DType::BFloat16};
inline constexpr DType kCodeTypes[] = {DType::Int8, DType::Float8E4M3, DType::Float8E4M3Fnuz};

// The value of a bit pattern of any dtype up to 32 bits.
double decode(std::uint32_t bits, DType dtype);

// Rounds to nearest even. 8-bit formats saturate, and NaN is 0 in int8.
std::uint32_t encode(double value, DType dtype);

inline double rounded(double value, DType dtype) { return decode(encode(value, dtype), dtype); }

// 127, 448 or 240.
float max_code(DType dtype);

// Equal with the same sign, or both NaN.
bool identical(double a, double b);

}  // namespace narrowbit::test
