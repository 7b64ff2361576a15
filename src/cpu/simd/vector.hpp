// What can be written once for every vector width, on GCC's and Clang's vector extensions.
//
// The rest comes from an instruction set `V`, one to a source file in this folder; portable.cpp
// documents the members. `V` has internal linkage, and so has every template instantiated with it:
// the linker can never hand AVX code to the portable path. For that to hold, code that those files
// include may call only templates on `V`, NARROWBIT_INLINE functions and C functions, and nothing
// else from the standard library. A test looks for symbols that break this rule.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats/arithmetic.hpp"

namespace narrowbit::cpu {

template <class V>
using Floats = typename V::Floats;
template <class V>
using Ints = typename V::Ints;
template <class V>
using Bits = typename V::Bits;

// Two vectors of consecutive values: what one register of 16-bit values widens to.
template <class V>
struct FloatPair {
  Floats<V> low;
  Floats<V> high;
};

template <class Vector>
NARROWBIT_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
NARROWBIT_INLINE void store(void* out, Vector vector) {
  std::memcpy(out, &vector, sizeof vector);
}

// Subtracting 0 changes no value, not even -0, so compilers reduce this to a broadcast.
template <class Vector, class Lane>
NARROWBIT_INLINE Vector splat(Lane value) {
  return value - Vector{};
}

template <class V>
NARROWBIT_INLINE Ints<V> lane_indices() {
  constexpr std::int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints<V>>(kIndices);
}

template <class V>
NARROWBIT_INLINE Ints<V> magnitudes(Floats<V> values) {
  return reinterpret_cast<Ints<V>>(values) & static_cast<std::int32_t>(kMagnitudeMask);
}

template <class V>
NARROWBIT_INLINE Ints<V> nan_mask(Floats<V> values) {
  return magnitudes<V>(values) > static_cast<std::int32_t>(kInfinityBits);
}

template <class Vector>
NARROWBIT_INLINE Vector lane_max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class Vector>
NARROWBIT_INLINE Vector lane_min(Vector a, Vector b) {
  return a < b ? a : b;
}

template <class V>
NARROWBIT_INLINE Floats<V> to_floats(Ints<V> values) {
  return __builtin_convertvector(values, Floats<V>);
}

using Quad = std::int32_t __attribute__((vector_size(16)));

// The largest of each 128 bits' first lanes, of their second lanes, and so on.
template <class V>
NARROWBIT_INLINE Quad largest_quad(Ints<V> values) {
  Quad quads[V::kLanes / 4];
  store(quads, values);
  Quad top = quads[0];
  for (int i = 1; i < V::kLanes / 4; ++i) top = lane_max(top, quads[i]);
  return top;
}

template <class V>
NARROWBIT_INLINE std::int32_t largest_lane(Ints<V> values) {
  const Quad top = largest_quad<V>(values);
  return larger(larger<std::int32_t>(top[0], top[2]), larger<std::int32_t>(top[1], top[3]));
}

// Turns four vectors so that, within each 128 bits, rows become columns.
template <class V>
NARROWBIT_INLINE void transpose_quads(Bits<V> (&rows)[4]) {
  const Bits<V> even_low = V::zip_low(rows[0], rows[2]);
  const Bits<V> even_high = V::zip_high(rows[0], rows[2]);
  const Bits<V> odd_low = V::zip_low(rows[1], rows[3]);
  const Bits<V> odd_high = V::zip_high(rows[1], rows[3]);
  rows[0] = V::zip_low(even_low, odd_low);
  rows[1] = V::zip_high(even_low, odd_low);
  rows[2] = V::zip_low(even_high, odd_high);
  rows[3] = V::zip_high(even_high, odd_high);
}

// Writes the sums of the lanes of four vectors, of floats or of bits, to words `stride` apart.
template <class V, class Vector>
NARROWBIT_INLINE void store_lane_sums(std::uint32_t* out, std::int64_t stride,
                                      const Vector (&vectors)[4]) {
  Bits<V> turned[4];
  for (int i = 0; i < 4; ++i) turned[i] = reinterpret_cast<Bits<V>>(vectors[i]);
  transpose_quads<V>(turned);
  const auto at = [&](int i) { return reinterpret_cast<Vector>(turned[i]); };
  const Vector partial = (at(0) + at(1)) + (at(2) + at(3));
  for (int i = 0; i < 4; ++i) {
    auto sum = partial[i];
    for (int lane = i + 4; lane < V::kLanes; lane += 4) sum += partial[lane];
    std::memcpy(out + i * stride, &sum, sizeof sum);
  }
}

// The first `count` of Size elements, followed by zeros: the end of a row, made safe to load.
template <class T, int Size>
struct ZeroPadded {
  T elements[Size] = {};

  NARROWBIT_INLINE ZeroPadded(const T* source, std::int64_t count) {
    std::memcpy(elements, source, count * sizeof(T));
  }
};

}  // namespace narrowbit::cpu
