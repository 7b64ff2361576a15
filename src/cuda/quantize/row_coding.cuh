// A row's range, and its codes: from memory for any row, or from registers for most.
#pragma once

#include <cstdint>

#include "cuda/ptx/convert.cuh"
#include "cuda/quantize/row_choice.hpp"
#include "problems/row_quantization.hpp"

namespace narrowbit::cuda {

// One thread's share of a RowRange.
struct PartialRange {
  float amax = 0;
  float low = kMaxFloat;
  float high = -kMaxFloat;

  __device__ void add_magnitude(float value) { amax = ptx::max_keeping_nan(amax, fabsf(value)); }
  __device__ void add_bounds(float value) { low = fminf(low, value), high = fmaxf(high, value); }

  template <class Team>
  __device__ RowRange reduce(const RowQuantization& problem, Team& team) const {
    RowRange range{float_from_bits(team.max(magnitude_bits(amax)))};
    if (problem.source == ScaleSource::Asymmetric && problem.columns > 0) {
      range.low = -signed_max(team, -low);
      range.high = signed_max(team, high);
    }
    return range;
  }

 private:
  // Flipping bits this way makes unsigned order equal float order.
  template <class Team>
  __device__ static float signed_max(Team& team, float value) {
    const std::uint32_t bits = bits_of(value);
    const std::uint32_t key = team.max(bits >> 31 ? ~bits : bits | 0x80000000);
    return float_from_bits(key >> 31 ? key & kMagnitudeMask : ~key);
  }
};

struct RowInMemory {
  const RowQuantization& problem;
  RowIndex row;
  const float* smoothing;

  __device__ float value(std::int64_t column) const {
    const float x = load_float(problem.input.data, problem.input_dtype,
                               problem.input.offset(row) + column * problem.input.column_stride);
    return smoothing == nullptr ? x : x * smoothing[column * problem.smoothing.column_stride];
  }

  template <class Team>
  __device__ void encode(const Coding& coding, const Team& team) const {
    std::uint8_t* codes = problem.codes.data + problem.codes.offset(row);
#pragma unroll 1
    for (std::int64_t column = team.rank(); column < problem.columns; column += team.size()) {
      codes[column * problem.codes.column_stride] =
          encode_value(value(column), coding, problem.code_dtype, problem.truncates);
    }
  }
};

// Whether `encode_in_registers` gives the bits of `encode_value` for this row.
__device__ inline bool can_encode_in_registers(const RowQuantization& problem, const Coding& coding,
                                               float amax) {
  constexpr float kSafe = 0x1p60F;  // no step of the division below overflows or loses bits
  const float divisor = fabsf(coding.factor);
  return problem.code_dtype != DType::Float8E4M3Fnuz && amax < kSafe &&
         (!coding.divides || (divisor > 1 / kSafe && divisor < kSafe));
}

template <int Chunks>
__device__ void encode_in_registers(const RowQuantization& problem, const Coding& coding,
                                    float (&values)[Chunks][kChunkColumns],
                                    uint2 (&codes)[Chunks]) {
  const auto transform = [&](auto step) {
#pragma unroll
    for (auto& chunk : values) {
#pragma unroll
      for (float& value : chunk) value = step(value);
    }
  };
  const auto pack = [&](auto format) {
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      codes[i] = {ptx::pack_codes(format, values[i]), ptx::pack_codes(format, values[i] + 4)};
    }
  };

  if (coding.divides) {
    // With a correctly rounded reciprocal, one correction gives the correctly rounded quotient.
    // The signs are placed so that a zero keeps its own.
    const float divisor = fabsf(coding.factor);
    const float reciprocal = __frcp_rn(divisor);
    transform([&](float value) {
      const float estimate = value * reciprocal;
      return fmaf(-fmaf(estimate, divisor, -value), reciprocal, estimate);
    });
    if (coding.factor < 0) transform([](float value) { return -value; });
  } else {
    transform([&](float value) { return value * coding.factor; });
  }
  if (problem.code_dtype == DType::Float8E4M3) return pack(Fp8{});
  if (problem.truncates) transform([](float value) { return truncf(value); });
  if (coding.zero_point != 0) {
    transform([&](float value) { return rintf(value) + static_cast<float>(coding.zero_point); });
  }
  pack(Int8{});
}

}  // namespace narrowbit::cuda
