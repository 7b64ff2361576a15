// The few-row kernel: dot products that decode the weight in registers as it arrives from memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/kernels/table.hpp"
#include "cpu/simd/codecs.hpp"
#include "narrowbit/quantized_matrix.hpp"

namespace narrowbit::cpu {

// An operand policy says how one step of weight codes is loaded and meets a row of activations.

template <class V>
struct Int8ByInt8 {
  using Vector = Bits<V>;
  static constexpr int kCodesPerWord = V::kCodesPerWord;
  static constexpr int kStep = V::kLanes * kCodesPerWord;

  NARROWBIT_INLINE static Vector load_weights(const std::uint8_t* codes) {
    return V::load_weight_words(codes);
  }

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

  NARROWBIT_INLINE static FloatPair<V> load_weights(const std::uint8_t* codes) {
    if constexpr (kIsFp8) {
      return V::load_fp8(codes);
    } else {
      return load_pair<V>(Format{}, codes);
    }
  }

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
  using Vector = typename Operands::Vector;
  using Codes = const std::uint8_t*;

  Vector sums[Rows][Columns] = {};

  NARROWBIT_INLINE void add_step(const Word* a, std::int64_t a_stride, const Codes* weights,
                                 std::int64_t at) {
#pragma GCC unroll 4
    for (int column = 0; column < Columns; ++column) {
      const auto decoded = Operands::load_weights(weights[column] + at);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        sums[row][column] = Operands::add_product(sums[row][column], decoded, a + row * a_stride);
      }
    }
  }

  NARROWBIT_INLINE void add_run(const Word* a, std::int64_t a_stride, const Codes* weights,
                                std::int64_t begin, std::int64_t end, std::int64_t lookahead) {
    constexpr int kStep = Operands::kStep;
    constexpr int kStepWords = kStep / Operands::kCodesPerWord;
    a += begin / Operands::kCodesPerWord;
    std::int64_t at = begin;
    while (at + kChunk <= end) {
#pragma GCC unroll 4
      for (int column = 0; column < Columns; ++column) {
        __builtin_prefetch(weights[column] + at + lookahead);
      }
#pragma GCC unroll 1
      for (int i = 0; i < kChunk / kStep; ++i, at += kStep, a += kStepWords) {
        add_step(a, a_stride, weights, at);
      }
    }
    if (at == end) return;
    std::uint8_t padded[Columns][kChunk] = {};
    Codes last[Columns];
    for (int column = 0; column < Columns; ++column) {
      std::memcpy(padded[column], weights[column] + at, end - at);
      last[column] = padded[column];
    }
#pragma GCC unroll 1
    for (std::int64_t i = 0; i < end - at; i += kStep, a += kStepWords) {
      add_step(a, a_stride, last, i);
    }
  }
};

// Rows activation rows from `row` against kStreamColumns weight rows from `column`.
template <class V, class Operands, int Rows>
void stream_columns(const StreamedProduct& product, std::int64_t row, std::int64_t column) {
  // Half of the registers hold sums; the rest are for decoding.
  constexpr int kColumns = Rows * kStreamColumns <= V::kRegisters / 2 ? kStreamColumns : 2;
  const std::int64_t run_length = product.run_scales.data != nullptr ? kBlockSize : product.k;
  // The same place in the next rows. Rows are often shorter than a page, where the hardware's
  // prefetcher never gets up to speed.
  const std::int64_t lookahead = kStreamColumns * product.weight_stride;

  typename Operands::Vector totals[Rows][kStreamColumns] = {};
  for (int first = 0; first < kStreamColumns; first += kColumns) {
    std::int64_t columns[kColumns];
    const std::uint8_t* weights[kColumns];
    for (int i = 0; i < kColumns; ++i) {
      columns[i] = smaller(column + first + i, product.columns - 1);  // repeats the last row
      weights[i] = product.weights + columns[i] * product.weight_stride;
    }
    for (std::int64_t begin = 0; begin < product.k; begin += run_length) {
      StreamedBlock<V, Operands, Rows, kColumns> block;
      block.add_run(product.a + row * product.a_stride, product.a_stride, weights, begin,
                    smaller(begin + run_length, product.k), lookahead);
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
    store_lane_sums<V>(product.sums + (row + r) * product.sums_stride + column, totals[r]);
  }
}

// Later activation rows find the weight rows in cache, so memory is read once.
template <class V, class Operands>
void stream(const StreamedProduct& product) {
  for (std::int64_t column = 0; column < product.columns; column += kStreamColumns) {
    std::int64_t row = 0;
    for (; row + 4 <= product.rows; row += 4) stream_columns<V, Operands, 4>(product, row, column);
    const std::int64_t rest = product.rows - row;
    if (rest == 3) stream_columns<V, Operands, 3>(product, row, column);
    if (rest == 2) stream_columns<V, Operands, 2>(product, row, column);
    if (rest == 1) stream_columns<V, Operands, 1>(product, row, column);
  }
}

}  // namespace narrowbit::cpu
