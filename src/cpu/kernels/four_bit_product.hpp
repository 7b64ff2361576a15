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
        unit_shift_(larger(values_.block_shift - kUnitShift, 0)) {}

  // Repeats each block's term for its units, which spares the inner loop all index arithmetic.
  NARROWBIT_INLINE void spread(float* terms, std::int64_t phase, std::int64_t units) const {
    // Backwards, so that no block's term is overwritten before it is read.
    for (std::int64_t unit = round_up(units, V::kLanes); (unit -= V::kLanes) >= 0;) {
      const auto place = static_cast<int>(phase + unit);
      const Ints<V> blocks = (lane_indices<V>() + place % (1 << unit_shift_)) >> unit_shift_;
      store(terms + unit, V::template look_up<V::kLanes>(terms + (place >> unit_shift_), blocks));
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
        FourBitRun<V>& run = runs_[i];
        run.read(values_, row * row_units + first, units);
        if (unit_shift_ == 0) continue;
        spread(run.scales, run.phase, units);
        if (values_.zero_points != nullptr) spread(run.zero_points, run.phase, units);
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
    constexpr bool kChainsAreHalves = Kind == Blocks::HalfUnits && !kLanesPartHalves;
    // With few rows, one chain of additions would leave a step waiting for it.
    constexpr int kChains = kChainsAreHalves || (Rows <= 2 && !Table::kPairs) ? 2 : 1;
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
        const auto of_lanes = [&](const float* of_units) {
          return V::template look_up<V::kLanes>(of_units + unit, lane_indices<V>() / 4);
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
  FourBitRun<V> runs_[kStreamColumns];
  Floats<V> totals_[kMaxFourBitRows][kStreamColumns];
};

template <class V, class Table>
consteval FourBitStream four_bit_stream() {
  return {FourBitStreamer<V, Table>::arrange, FourBitStreamer<V, Table>::stream, Table::kPairs};
}

}  // namespace narrowbit::cpu
