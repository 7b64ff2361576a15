// The float formats that operations read and write.
#pragma once

#include <cstdint>

#include "formats/arithmetic.hpp"
#include "formats/minifloat.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

struct Float32 {
  using Storage = float;
  NARROWBIT_INLINE static float decode(float value) { return value; }
  NARROWBIT_INLINE static float encode(float value) { return value; }
};

struct BFloat16 {
  using Storage = std::uint16_t;

  NARROWBIT_INLINE static float decode(Storage code) {
    return float_from_bits(std::uint32_t{code} << 16);
  }

  NARROWBIT_INLINE static Storage encode(float value) {
#ifdef __CUDA_ARCH__
    Storage code;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(value));
    return code;
#else
    const std::uint32_t bits = bits_of(value);
    return is_nan(value) ? 0x7FFF
                         : static_cast<Storage>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
#endif
  }
};

struct Float16 {
  using Storage = std::uint16_t;
  using Magnitude = Minifloat<10, 15>;

  NARROWBIT_INLINE static float decode(Storage code) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
    return value;
#else
    const std::uint32_t magnitude = code & 0x7FFFU;
    const std::uint32_t bits = magnitude >= 0x7C00 ? kInfinityBits | (magnitude << 13)
                                                   : bits_of(Magnitude::decode(magnitude));
    return float_from_bits(bits | ((code & 0x8000U) << 16));
#endif
  }

  NARROWBIT_INLINE static Storage encode(float value) {
#ifdef __CUDA_ARCH__
    Storage code;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
    return code;
#else
    constexpr std::uint32_t kOverflowBits = 0x47800000;  // 65536 encodes as infinity
    const std::uint32_t code = Magnitude::encode(smaller(magnitude_bits(value), kOverflowBits));
    return is_nan(value) ? 0x7FFF : static_cast<Storage>(code | ((bits_of(value) >> 16) & 0x8000));
#endif
  }
};

// Calls `body` with the format of `dtype`, which must be one of the three above.
template <class Body>
decltype(auto) dispatch_float(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::Float16:
      return body(Float16{});
    case DType::BFloat16:
      return body(BFloat16{});
    default:
      return body(Float32{});
  }
}

// For the places where a branch for each element costs less than a kernel for each dtype.
NARROWBIT_INLINE float load_float(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::Float32) return static_cast<const float*>(data)[index];
  const std::uint16_t code = static_cast<const std::uint16_t*>(data)[index];
  return dtype == DType::Float16 ? Float16::decode(code) : BFloat16::decode(code);
}

NARROWBIT_INLINE void store_float(void* data, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::Float32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<std::uint16_t*>(data)[index] =
        dtype == DType::Float16 ? Float16::encode(value) : BFloat16::encode(value);
  }
}

}  // namespace narrowbit
