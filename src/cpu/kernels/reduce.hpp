// The reductions behind the statistics. kernels/table.hpp has their contracts.
#pragma once

#include <cstdint>

#include "cpu/simd/codecs.hpp"

namespace narrowbit::cpu {

template <class V>
void raise_amax(const void* source, DType dtype, std::int64_t count, float* amax_buffer) {
  const auto raise = [](float* amax, Floats<V> values) {
    store(amax, lane_max(magnitudes<V>(load<Floats<V>>(amax)), magnitudes<V>(values)));
  };
  dispatch_float(dtype, [=](auto format) {
    load_row<V>(format, source, count, [=](std::int64_t i, FloatPair<V> values) {
      raise(amax_buffer + i, values.low);
      raise(amax_buffer + i + V::kLanes, values.high);
    });
  });
}

// Plain loops that the compiler vectorises. The number of partial sums is the same for every `V`,
// so calibration makes the same choices on every processor.
template <class V>
void add_squared_error(const float* candidate, const float* reference, std::int64_t count,
                       double* sums) {
  constexpr int kPartials = 16;
  double errors[kPartials] = {};
  double norms[kPartials] = {};
  const auto add = [&](std::int64_t i, int partial) {
    const double expected = reference[i];
    const double error = candidate[i] - expected;
    errors[partial] += error * error;
    norms[partial] += expected * expected;
  };
  std::int64_t i = 0;
  for (; i + kPartials <= count; i += kPartials) {
    for (int partial = 0; partial < kPartials; ++partial) add(i + partial, partial);
  }
  for (; i < count; ++i) add(i, 0);
  for (int partial = 0; partial < kPartials; ++partial) {
    sums[0] += errors[partial];
    sums[1] += norms[partial];
  }
}

template <class V>
std::uint32_t sum_int8(const std::uint8_t* codes, std::int64_t count) {
  Bits<V> sums{};
  std::int64_t i = 0;
  for (; i + V::kLanes <= count; i += V::kLanes) {
    sums += reinterpret_cast<Bits<V>>(V::load_int8(codes + i));
  }
  std::uint32_t sum = 0;
  for (int lane = 0; lane < V::kLanes; ++lane) sum += sums[lane];
  for (; i < count; ++i) sum += static_cast<std::uint32_t>(static_cast<std::int8_t>(codes[i]));
  return sum;
}

}  // namespace narrowbit::cpu
