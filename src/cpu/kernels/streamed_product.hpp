// The few-row kernel: dot products that decode the weight in registers as it arrives from memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/kernels/table.hpp"
#include "cpu/simd/codecs.hpp"
#include "narrowbit/quantized_matrix.hpp"

namespace narrowbit::cpu {

// Bytes. Far enough to cover memory's latency, and to cross pages, where hardware prefetch stops.
inline constexpr std::int64_t kStreamLookahead = 1024;

// An operand policy says how one step of weight codes is decoded and meets a row of activations.
// `Weights` decodes in two parts, like V::StagedFp8.

template <class V>
struct Int8ByInt8 {
  using Vector = Bits<V>;
  static constexpr int kCodesPerWord = V::kCodesPerWord;
  static constexpr int kStep = V::kLanes * kCodesPerWord;

  struct Weights {
    const std::uint8_t* codes;
    NARROWBIT_INLINE void stage(const std::uint8_t* source) { codes = source; }
    [[nodiscard]] NARROWBIT_INLINE Vector widen() const { return V::load_weight_words(codes); }
  };

  NARROWBIT_INLINE static Vector add_product(Vector sums, Vector weights, const Word* a) {
    return V::add_dot(sums, weights, load<Vector>(a));
  }

  NARROWBIT_INLINE static Vector add_run(Vector total, Vector run, float /*scale*/) {
    return total + run;
  }
};

template <class V, class Format>
struct FloatByCodes {
  using Vector = Floats<V>;
  static constexpr int kCodesPerWord = 1;
  static constexpr int kStep = 2 * V::kLanes;
  static constexpr bool kIsFp8 = std::is_same_v<Format, Fp8>;

  struct Int8Weights {
    const std::uint8_t* codes;
    NARROWBIT_INLINE void stage(const std::uint8_t* source) { codes = source; }
    [[nodiscard]] NARROWBIT_INLINE FloatPair<V> widen() const {
      return load_pair<V>(Int8{}, codes);
    }
  };
  using Weights = std::conditional_t<kIsFp8, typename V::StagedFp8, Int8Weights>;

  NARROWBIT_INLINE static Vector add_product(Vector sums, FloatPair<V> weights, const Word* a) {
    sums = V::multiply_add(weights.low, load<Vector>(a), sums);
    return V::multiply_add(weights.high, load<Vector>(a + V::kLanes), sums);
  }

  NARROWBIT_INLINE static Vector add_run(Vector total, Vector run, float scale) {
    return V::multiply_add(run, splat<Vector>(kIsFp8 ? scale * kFp8LoadDivisor : scale), total);
  }
};

// The products of Rows activation rows with Columns weight rows.
template <class V, class Operands, int Rows, int Columns>
struct StreamedBlock {
  using Codes = const std::uint8_t*;

  typename Operands::Vector sums[Rows][Columns] = {};

  NARROWBIT_INLINE void add_chunk(const Word* a, std::int64_t a_stride, const Codes* weights,
                                  std::int64_t at) {
    constexpr int kSteps = kChunk / Operands::kStep;
    typename Operands::Weights staged[kSteps][Columns];
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 4
      for (int column = 0; column < Columns; ++column) {
        staged[step][column].stage(weights[column] + at + step * Operands::kStep);
      }
    }
#pragma GCC unroll 4
    for (int step = 0; step < kSteps; ++step, a += Operands::kStep / Operands::kCodesPerWord) {
#pragma GCC unroll 4
      for (int column = 0; column < Columns; ++column) {
        const auto decoded = staged[step][column].widen();
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          sums[row][column] = Operands::add_product(sums[row][column], decoded, a + row * a_stride);
        }
      }
    }
  }

  NARROWBIT_INLINE void add_run(const Word* a, std::int64_t a_stride, const Codes* weights,
                                std::int64_t begin, std::int64_t end) {
    a += begin / Operands::kCodesPerWord;
    std::int64_t at = begin;
    for (; at + kChunk <= end; at += kChunk, a += kChunk / Operands::kCodesPerWord) {
#pragma GCC unroll 4
      for (int column = 0; column < Columns; ++column) {
        __builtin_prefetch(weights[column] + at + kStreamLookahead);
      }
      add_chunk(a, a_stride, weights, at);
    }
    if (at == end) return;
    std::uint8_t padded[Columns][kChunk] = {};
    Codes last[Columns];
    for (int column = 0; column < Columns; ++column) {
      std::memcpy(padded[column], weights[column] + at, end - at);
      last[column] = padded[column];
    }
    add_chunk(a, a_stride, last, 0);
  }
};

// Rows activation rows from `row` against weight row `column` of each band.
template <class V, class Operands, int Rows>
void stream_columns(const StreamedProduct& product, std::int64_t row, std::int64_t column,
                    std::int64_t band) {
  // Half of the registers hold sums; the rest are for decoding.
  constexpr int kColumns = Rows * kStreamColumns <= V::kRegisters / 2 ? kStreamColumns : 2;
  const std::int64_t run_length = product.run_scales.data != nullptr ? kBlockSize : product.k;

  typename Operands::Vector totals[Rows][kStreamColumns] = {};
  for (int first = 0; first < kStreamColumns; first += kColumns) {
    std::int64_t columns[kColumns];
    const std::uint8_t* weights[kColumns];
    for (int i = 0; i < kColumns; ++i) {
      columns[i] =
          smaller(column + (first + i) * band, product.columns - 1);  // repeats the last row
      weights[i] = product.weights + columns[i] * product.weight_stride;
    }
    for (std::int64_t begin = 0; begin < product.k; begin += run_length) {
      StreamedBlock<V, Operands, Rows, kColumns> block;
      block.add_run(product.a + row * product.a_stride, product.a_stride, weights, begin,
                    smaller(begin + run_length, product.k));
#pragma GCC unroll 4
      for (int i = 0; i < kColumns; ++i) {
        const float scale =
            product.run_scales.at(product.first_column + columns[i], begin >> kBlockShift);
#pragma GCC unroll 4
        for (int r = 0; r < Rows; ++r) {
          totals[r][first + i] = Operands::add_run(totals[r][first + i], block.sums[r][i], scale);
        }
      }
    }
  }
  for (int r = 0; r < Rows; ++r) {
    store_lane_sums<V>(product.sums + (row + r) * product.sums_stride + column, band, totals[r]);
  }
}

// The weight rows are cut into kStreamColumns bands that are read side by side. A few long streams
// draw up to twice the bandwidth of one, or of neighbouring rows read together.
// Later activation rows find the weight rows in cache, so memory is read once.
template <class V, class Operands>
void stream(const StreamedProduct& product) {
  const std::int64_t band = ceil_div(product.columns, kStreamColumns);
  for (std::int64_t column = 0; column < band; ++column) {
    std::int64_t row = 0;
    for (; row + 4 <= product.rows; row += 4)
      stream_columns<V, Operands, 4>(product, row, column, band);
    const std::int64_t rest = product.rows - row;
    if (rest == 3) stream_columns<V, Operands, 3>(product, row, column, band);
    if (rest == 2) stream_columns<V, Operands, 2>(product, row, column, band);
    if (rest == 1) stream_columns<V, Operands, 1>(product, row, column, band);
  }
}

}  // namespace narrowbit::cpu
