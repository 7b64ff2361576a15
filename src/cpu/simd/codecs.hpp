// The formats of src/formats on vectors, bit for bit.
#pragma once

#include <cstdint>

#include "cpu/simd/vector.hpp"
#include "formats/codes.hpp"
#include "formats/floats.hpp"

namespace narrowbit::cpu {

// V::StagedFp8 gives values divided by this: it reads fp8 bits as fp16, whose bias is larger by 8.
inline constexpr float kFp8LoadDivisor = 256;

template <class V>
NARROWBIT_INLINE FloatPair<V> load_pair(Float32 /*format*/, const float* source) {
  return {load<Floats<V>>(source), load<Floats<V>>(source + V::kLanes)};
}

template <class V>
NARROWBIT_INLINE FloatPair<V> load_pair(Float16 /*format*/, const std::uint16_t* source) {
  return {V::load_float16(source), V::load_float16(source + V::kLanes)};
}

template <class V>
NARROWBIT_INLINE FloatPair<V> load_pair(BFloat16 /*format*/, const std::uint16_t* source) {
  return {reinterpret_cast<Floats<V>>(V::load_uint16(source) << 16),
          reinterpret_cast<Floats<V>>(V::load_uint16(source + V::kLanes) << 16)};
}

template <class V>
NARROWBIT_INLINE FloatPair<V> load_pair(Int8 /*format*/, const std::uint8_t* source) {
  return {to_floats<V>(V::load_int8(source)), to_floats<V>(V::load_int8(source + V::kLanes))};
}

template <class V>
NARROWBIT_INLINE FloatPair<V> load_pair(Fp8 /*format*/, const std::uint8_t* source) {
  typename V::StagedFp8 staged;
  staged.stage(source);
  const FloatPair<V> divided = staged.widen();
  return {divided.low * kFp8LoadDivisor, divided.high * kFp8LoadDivisor};
}

// Lane by lane, since no matmul reads this format.
template <class V>
NARROWBIT_INLINE FloatPair<V> load_pair(Fp8Fnuz /*format*/, const std::uint8_t* source) {
  float values[2 * V::kLanes];
  for (int i = 0; i < 2 * V::kLanes; ++i) values[i] = Fp8Fnuz::decode(source[i]);
  return load_pair<V>(Float32{}, values);
}

// Every NaN is stored the same way, as its payload would depend on the instruction set.
template <class V>
NARROWBIT_INLINE void store_floats(Float32 /*format*/, float* out, Floats<V> values) {
  store(out, nan_mask<V>(values) ? splat<Floats<V>>(quiet_nan()) : values);
}

template <class V>
NARROWBIT_INLINE void store_floats(Float16 /*format*/, std::uint16_t* out, Floats<V> values) {
  const auto full_payload = splat<Floats<V>>(float_from_bits(kMagnitudeMask));
  V::store_float16(out, nan_mask<V>(values) ? full_payload : values);
}

template <class V>
NARROWBIT_INLINE Bits<V> encode_bfloat16(Floats<V> values) {
  const auto bits = reinterpret_cast<Bits<V>>(values);
  const Bits<V> rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return nan_mask<V>(values) ? splat<Bits<V>>(0x7FFFU) : rounded;
}

template <class V>
NARROWBIT_INLINE void store_floats(BFloat16 /*format*/, std::uint16_t* out, Floats<V> values) {
  V::store_uint16(out, encode_bfloat16<V>(values));
}

// Writes `vector_at(i)` to out[i...] for each vector of `count` elements, and nothing beyond.
template <class V, class Format, class VectorAt>
NARROWBIT_INLINE void store_row(Format format, void* row, std::int64_t count, VectorAt vector_at) {
  auto* out = static_cast<typename Format::Storage*>(row);
  std::int64_t i = 0;
  for (; i + V::kLanes <= count; i += V::kLanes) store_floats<V>(format, out + i, vector_at(i));
  if (i == count) return;
  typename Format::Storage last[V::kLanes];
  store_floats<V>(format, last, vector_at(i));
  std::memcpy(out + i, last, (count - i) * sizeof *out);
}

// Calls `visit(i, pair)` for each pair of vectors of `count` elements; the last ends in zeros.
template <class V, class Format, class Visit>
NARROWBIT_INLINE void load_row(Format format, const void* row, std::int64_t count, Visit visit) {
  constexpr int kStep = 2 * V::kLanes;
  const auto* source = static_cast<const typename Format::Storage*>(row);
  std::int64_t i = 0;
  for (; i + kStep <= count; i += kStep) visit(i, load_pair<V>(format, source + i));
  if (i == count) return;
  const ZeroPadded<typename Format::Storage, kStep> last(source + i, count - i);
  visit(i, load_pair<V>(format, last.elements));
}

// The encoders return codes as signed bytes, for V::narrow_to_int8.

// `whole` must hold whole numbers.
template <class V>
NARROWBIT_INLINE Ints<V> encode_int8(Floats<V> whole) {
  const Floats<V> bounded = V::clamp(whole, -128.0F, Int8::kMax);
  return __builtin_convertvector(bounded, Ints<V>) & ~nan_mask<V>(whole);
}

template <class V, class Format>
NARROWBIT_INLINE Ints<V> encode_fp8(Floats<V> values) {
  using Magnitude = typename Format::Magnitude;
  constexpr int kDropped = Magnitude::kDroppedBits;
  constexpr auto kAnchor = static_cast<std::int32_t>(Magnitude::kSubnormalAnchorBits);
  constexpr auto kSmallestNormal = static_cast<std::int32_t>(Magnitude::kSmallestNormalBits);
  constexpr auto kRoundAndRebias =
      (1 << (kDropped - 1)) - 1 - static_cast<std::int32_t>(Magnitude::kRebias);

  const Ints<V> magnitude =
      lane_min(magnitudes<V>(values), magnitudes<V>(splat<Floats<V>>(Format::kMax)));
  const Ints<V> normal = (magnitude + kRoundAndRebias + ((magnitude >> kDropped) & 1)) >> kDropped;
  const Floats<V> anchored = reinterpret_cast<Floats<V>>(magnitude) + float_from_bits(kAnchor);
  const Ints<V> code =
      magnitude < kSmallestNormal ? reinterpret_cast<Ints<V>>(anchored) - kAnchor : normal;

  Ints<V> sign = (reinterpret_cast<Ints<V>>(values) >> 31) & -0x80;
  if constexpr (Format::kNan == 0x80) sign &= code != 0;  // -0 would read as NaN
  const auto nan = splat<Ints<V>>(std::int32_t{static_cast<std::int8_t>(Format::kNan)});
  return nan_mask<V>(values) ? nan : code | sign;
}

}  // namespace narrowbit::cpu
