// From 4-bit codes to floats in memory. kernels/table.hpp has the contracts.
#pragma once

#include <cstdint>

#include "cpu/kernels/convert.hpp"
#include "cpu/kernels/table.hpp"
#include "problems/four_bit.hpp"

namespace narrowbit::cpu {

inline constexpr std::int64_t kRunUnits = 128;

// What kernels are compiled for: whole units in a block, that with zero points, or two blocks a
// unit.
enum class Blocks : std::uint8_t { Plain, WithZeroPoints, HalfUnits };

// Up to kRunUnits consecutive units, with the scale and zero point of each of their blocks as
// floats.
template <class V>
struct FourBitRun {
  static constexpr std::int64_t kRoom = kRunUnits + V::kLanes;  // a whole vector from any block

  alignas(64) float scales[kRoom + kRunUnits];
  alignas(64) float zero_points[kRoom];
  const std::uint8_t* codes;
  std::int64_t phase;  // units of the first block that lie before the run

  // With zero points, the run must lie within one row.
  NARROWBIT_INLINE void read(const FourBitValues& values, std::int64_t first_unit,
                             std::int64_t units) {
    const int shift = values.block_shift;
    const std::int64_t first = first_unit * kUnit >> shift;
    const std::int64_t count = (((first_unit + units) * kUnit - 1) >> shift) + 1 - first;
    codes = values.codes + first_unit * kUnitBytes;
    phase = first_unit - (first << shift >> kUnitShift);
    const auto* bytes = static_cast<const std::uint8_t*>(values.scales) + first;
    prefetch_scales(values, first + count, count);
    if (values.is_nested()) {
      read_nested(values, first, count, scales);
    } else if (values.format == FourBitFormat::Mxfp4) {
      for (std::int64_t i = 0; i < count; ++i) scales[i] = decode_e8m0(bytes[i]);
    } else if (values.format == FourBitFormat::Nvfp4) {
      decode<V>(bytes, DType::Float8E4M3, count, 0, *values.global_scale, scales);
    } else {
      decode_from<V>(values.scales, values.scale_dtype, first, count, scales);
    }
    if (values.zero_points != nullptr) read_zero_points(values, first, count, zero_points);
  }

 private:
  // Callers come back for the run that follows, and hardware prefetch misses so slow a stream.
  NARROWBIT_INLINE static void prefetch_scales(const FourBitValues& values, std::int64_t first,
                                               std::int64_t count) {
    const std::int64_t size = element_bytes(values.scale_dtype);
    const auto* bytes = static_cast<const std::uint8_t*>(values.scales) + first * size;
    for (std::int64_t at = 0; at < count * size + 64; at += 64) __builtin_prefetch(bytes + at);
  }

  static void read_nested(const FourBitValues& values, std::int64_t first, std::int64_t count,
                          float* out) {
    const auto* codes = static_cast<const std::uint8_t*>(values.scales) + first;
    const float* table = values.nested_table;
    const float offset = *values.nested_offset;
    for (std::int64_t i = 0; i < count;) {
      const std::int64_t run = (first + i) >> values.nested_shift;
      const std::int64_t end = smaller(((run + 1) << values.nested_shift) - first, count);
      const float scale = values.nested_scales[run];
      for (; i + V::kLanes <= end; i += V::kLanes) {
        store(out + i, V::look_up_bytes(table, codes + i) * scale + offset);
      }
      for (; i < end; ++i) out[i] = table[codes[i]] * scale + offset;
    }
  }

  static void read_zero_points(const FourBitValues& values, std::int64_t first, std::int64_t count,
                               float* out) {
    const std::int64_t row = first / values.blocks_per_row;
    const std::uint32_t* words =
        values.zero_points + first - (row - row / 8) * values.blocks_per_row;
    const auto shift = static_cast<int>(row % 8 * 4);
    for (std::int64_t i = 0; i < count; ++i) {
      out[i] = static_cast<float>(static_cast<int>(words[i] >> shift & 15) - 8);
    }
  }
};

template <class V, Blocks Kind>
void decode_units(const FourBitValues& values, std::int64_t first_unit, std::int64_t units,
                  float* out) {
  FourBitRun<V> run;
  run.read(values, first_unit, units);
  const FourBitTable table = values.table;
  const std::uint8_t* codes = run.codes;
  const int shift = values.block_shift;
  const Ints<V> shifts = ((lane_indices<V>() & 7) ^ (values.high_first() ? 1 : 0)) * 4;
  for (std::int64_t unit = 0; unit < units; ++unit) {
    // Callers come back for the run that follows.
    __builtin_prefetch(codes + units * kUnitBytes, 0, 2);
    const std::int64_t block = (run.phase + unit) * kUnit >> shift;
    const float scales[] = {run.scales[block],
                            run.scales[block + (Kind == Blocks::HalfUnits ? 1 : 0)]};
    const float zero_point = Kind == Blocks::WithZeroPoints ? run.zero_points[block] : 0;
#pragma GCC unroll 8
    for (int i = 0; i < kUnit; i += V::kLanes, out += V::kLanes, codes += V::kLanes / 2) {
      Floats<V> entries = V::template look_up<16>(table.at, V::load_code_words(codes) >> shifts);
      if constexpr (Kind == Blocks::WithZeroPoints) entries -= zero_point;
      store(out, entries * scales[i / kNvfp4Block]);
    }
  }
}

template <class V>
void decode_4bit(const FourBitValues& values, std::int64_t first, std::int64_t count, float* out) {
  const std::int64_t end = first + count;
  std::int64_t at = first;
  for (; at < end && at % kUnit != 0; ++at) out[at - first] = values.value(at);
  while (end - at >= kUnit) {
    std::int64_t units = smaller((end - at) / kUnit, kRunUnits);
    if (values.block_shift < kUnitShift) {
      decode_units<V, Blocks::HalfUnits>(values, at / kUnit, units, out + (at - first));
    } else if (values.zero_points == nullptr) {
      decode_units<V, Blocks::Plain>(values, at / kUnit, units, out + (at - first));
    } else {
      const std::int64_t row_units = values.blocks_per_row << (values.block_shift - kUnitShift);
      units = smaller(units, row_units - at / kUnit % row_units);
      decode_units<V, Blocks::WithZeroPoints>(values, at / kUnit, units, out + (at - first));
    }
    at += units * kUnit;
  }
  for (; at < end; ++at) out[at - first] = values.value(at);
}

}  // namespace narrowbit::cpu
