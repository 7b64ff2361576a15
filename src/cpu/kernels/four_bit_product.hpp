// The few-row kernel for 4-bit weights.
//
// A step loads one vector of codes, and a code table (see V::CodeTable) turns it into weights in
// the order that is cheapest for it. The activations are put in that order once a call. Each 128
// bits keep to one unit, so scales multiply a step's sums, and not its weights.
#pragma once

#include <cstdint>

#include "cpu/kernels/four_bit_decode.hpp"
#include "cpu/kernels/streamed_product.hpp"
#include "cpu/kernels/table.hpp"

namespace narrowbit::cpu {

inline constexpr int kCodesPerLane = 8;

template <class V, class Table>
class FourBitStreamer {
 public:
  // Where K is not whole steps, the last one moves back to end with the row. The values that it
  // then covers for a second time meet activations of 0.
  static void arrange(const Word* row, std::int64_t k, bool high_first, Word* buffer) {
    const int swap = high_first ? 1 : 0;
    for (std::int64_t at = 0; at < k; at += kStep, buffer += kStep / kValuesPerWord) {
      for (std::int64_t unit = 0; unit < kStepUnits; ++unit) {
        const std::int64_t first = smaller(at, k - kStep) + unit * kUnit;
        const auto value = [&](int vector, int lane) {
          return load<Word>(row + first + (Table::half_byte(vector, lane) ^ swap));
        };
#pragma GCC unroll 32
        for (int i = 0; i < 4 * kVectors; ++i) {
          Word word = value(i / 4, i % 4);
          if constexpr (Table::kPairs) word = word >> 16 | value(i / 4 + kVectors, i % 4);
          store<Word>(buffer + i / 4 * V::kLanes + unit * 4 + i % 4, first < at ? 0 : word);
        }
      }
    }
  }

  static void stream(const StreamedProduct& product) {
    FourBitStreamer streamer(product);
    const std::int64_t band = ceil_div(product.columns, kStreamColumns);
    for (std::int64_t column = 0; column < band; ++column) streamer.multiply(column, band);
  }

 private:
  static constexpr int kValuesPerWord = Table::kPairs ? 2 : 1;
  static constexpr int kVectors = kCodesPerLane / kValuesPerWord;
  static constexpr std::int64_t kStep = kCodesPerLane * V::kLanes;
  static constexpr std::int64_t kStepUnits = kStep / kUnit;
  // The two halves of a unit go either to different lanes, or else to different vectors.
  static constexpr bool kLanesPartHalves = Table::half_byte(0, 3) >= kNvfp4Block;

  NARROWBIT_INLINE static constexpr int half_of(int vector) {
    return Table::half_byte(vector, 0) / kNvfp4Block;
  }

  // Counts from the first block of the step.
  NARROWBIT_INLINE static Ints<V> half_unit_blocks(int half) {
    return kLanesPartHalves ? lane_indices<V>() / 2 : lane_indices<V>() / 4 * 2 + half;
  }

  explicit FourBitStreamer(const StreamedProduct& product)
      : product_(product),
        values_(*product.four_bit),
        table_(values_.table),
        unit_shift_(larger(values_.block_shift - kUnitShift, 0)) {
    for (int lane = 0; lane < (4 << unit_shift_) + V::kLanes; ++lane) {
      lane_blocks_[lane] = lane / 4 >> unit_shift_;
    }
  }

  // Every activation row against weight row `column` of each band; see `cpu::stream`.
  void multiply(std::int64_t column, std::int64_t band) {
    const std::int64_t row_units = product_.k / kUnit;
    for (std::int64_t unit = 0; unit < row_units; unit += kRunUnits) {
      const std::int64_t first = smaller(unit, row_units - kStepUnits);
      const std::int64_t units = smaller(row_units - first, kRunUnits);
      for (int i = 0; i < kStreamColumns; ++i) {
        // Past the end, a band repeats the last row.
        const std::int64_t row =
            product_.first_column + smaller(column + i * band, product_.columns - 1);
        runs_[i].read(values_, row * row_units + first, units);
      }
      if constexpr (!Table::kPairs) {
        if (values_.zero_points != nullptr) {
          add_rows<Blocks::WithZeroPoints>(unit, units);
          continue;
        }
      }
      if (values_.block_shift < kUnitShift) {
        add_rows<Blocks::HalfUnits>(unit, units);
      } else {
        add_rows<Blocks::Plain>(unit, units);
      }
    }
    for (std::int64_t row = 0; row < product_.rows; ++row) {
      store_lane_sums<V>(product_.sums + row * product_.sums_stride + column, band, totals_[row]);
    }
  }

  template <Blocks Kind>
  void add_rows(std::int64_t first_unit, std::int64_t units) {
    std::int64_t row = 0;
    for (; row + 4 <= product_.rows; row += 4) add_run<Kind, 4>(row, first_unit, units);
    const std::int64_t rest = product_.rows - row;
    if (rest == 3) add_run<Kind, 3>(row, first_unit, units);
    if (rest == 2) add_run<Kind, 2>(row, first_unit, units);
    if (rest == 1) add_run<Kind, 1>(row, first_unit, units);
  }

  template <Blocks Kind, int Rows>
  void add_run(std::int64_t first_row, std::int64_t first_unit, std::int64_t units) {
    const std::int64_t a_stride = product_.a_stride;
    const Word* a = product_.a + first_row * a_stride + first_unit * (kUnit / kValuesPerWord);
    const int shift = unit_shift_;
    const std::int64_t block_mask = (1 << shift) - 1;
    constexpr bool kChainsAreHalves = Kind == Blocks::HalfUnits && !kLanesPartHalves;
    // With few rows of narrow vectors, one chain of additions would leave a step waiting for it.
    constexpr int kChains = kChainsAreHalves || (Rows <= 2 && V::kLanes < 16) ? 2 : 1;
    Floats<V> sums[Rows * kStreamColumns];
    const auto total = [&](int i) -> Floats<V>& {
      return totals_[first_row + i / kStreamColumns][i % kStreamColumns];
    };
#pragma GCC unroll 16
    for (int i = 0; i < Rows * kStreamColumns; ++i) {
      sums[i] = first_unit == 0 ? Floats<V>{} : total(i);
    }
    for (std::int64_t at = 0; at < units; at += kStepUnits, a += kStep / kValuesPerWord) {
      const std::int64_t unit = smaller(at, units - kStepUnits);
#pragma GCC unroll 4
      for (int column = 0; column < kStreamColumns; ++column) {
        const FourBitRun<V>& run = runs_[column];
        const std::int64_t place = run.phase + unit;
        const auto of_lanes = [&](const float* of_blocks) {
          return V::template look_up<V::kLanes>(
              of_blocks + (place >> shift), load<Ints<V>>(lane_blocks_ + 4 * (place & block_mask)));
        };
        const std::uint8_t* codes = run.codes + unit * kUnitBytes;
        __builtin_prefetch(codes + kStreamLookahead);
        Floats<V> weights[kVectors];
        table_.decode(codes, weights);
        Floats<V> products[kChains][Rows] = {};
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) {
          if constexpr (Kind == Blocks::WithZeroPoints) weights[i] -= of_lanes(run.zero_points);
#pragma GCC unroll 4
          for (int row = 0; row < Rows; ++row) {
            Floats<V>& product = products[kChainsAreHalves ? half_of(i) : i % kChains][row];
            product = add_product(product, weights[i],
                                  load<Floats<V>>(a + row * a_stride + i * V::kLanes));
          }
        }
        const auto of_half = [&](int half) {
          return V::template look_up<V::kLanes>(run.scales + 2 * unit, half_unit_blocks(half));
        };
        const Floats<V> scales = Kind == Blocks::HalfUnits ? of_half(0) : of_lanes(run.scales);
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          Floats<V>& sum = sums[row * kStreamColumns + column];
          if constexpr (kChainsAreHalves) {
            sum = V::multiply_add(products[1][row], of_half(1), sum);
          } else if constexpr (kChains == 2) {
            products[0][row] += products[1][row];
          }
          sum = V::multiply_add(products[0][row], scales, sum);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < Rows * kStreamColumns; ++i) total(i) = sums[i];
  }

  NARROWBIT_INLINE static Floats<V> add_product(Floats<V> sums, Floats<V> weights, Floats<V> a) {
    if constexpr (Table::kPairs) {
      return Table::add_dot(sums, weights, a);
    } else {
      return V::multiply_add(weights, a, sums);
    }
  }

  const StreamedProduct& product_;
  const FourBitValues& values_;
  const Table table_;
  const int unit_shift_;  // log2 of the units in a block
  // From entry 4 * u on: the block of each lane, for a step that starts at unit u of block 0.
  alignas(64) std::int32_t lane_blocks_[4 * kLargestBlock / kUnit + V::kLanes];
  FourBitRun<V> runs_[kStreamColumns];
  Floats<V> totals_[kMaxFourBitRows][kStreamColumns];
};

template <class V, class Table>
consteval FourBitStream four_bit_stream() {
  return {FourBitStreamer<V, Table>::arrange, FourBitStreamer<V, Table>::stream, Table::kPairs};
}

}  // namespace narrowbit::cpu
