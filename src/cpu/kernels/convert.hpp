// Kernels that change the format or the layout of a row. kernels/table.hpp has their contracts.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/simd/codecs.hpp"

namespace narrowbit::cpu {

template <class V>
void decode(const void* source, DType dtype, std::int64_t count, float zero_point, float scale,
            float* buffer) {
  const auto decode_as = [=](auto format) {
    load_row<V>(format, source, count, [=](std::int64_t i, FloatPair<V> values) {
      store(buffer + i, (values.low - zero_point) * scale);
      store(buffer + i + V::kLanes, (values.high - zero_point) * scale);
    });
  };
  if (dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16) {
    dispatch_float(dtype, decode_as);
  } else {
    dispatch_code(dtype, decode_as);
  }
}

// Widens `count` elements of a float tensor, from its element `first`.
template <class V>
NARROWBIT_INLINE void decode_from(const void* source, DType dtype, std::int64_t first,
                                  std::int64_t count, float* buffer) {
  dispatch_float(dtype, [=](auto format) {
    const auto* start = static_cast<const typename decltype(format)::Storage*>(source) + first;
    load_row<V>(format, start, count, [=](std::int64_t i, FloatPair<V> values) {
      store(buffer + i, values.low);
      store(buffer + i + V::kLanes, values.high);
    });
  });
}

template <class V>
void narrow(const float* buffer, std::int64_t count, DType dtype, void* out) {
  dispatch_float(dtype, [=](auto format) {
    store_row<V>(format, out, count, [=](std::int64_t i) { return load<Floats<V>>(buffer + i); });
  });
}

template <class V>
void round_to_bfloat16(float* buffer, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += V::kLanes) {
    store(buffer + i, encode_bfloat16<V>(load<Floats<V>>(buffer + i)) << 16);
  }
}

template <class V, Bits<V> (*LoadWords)(const std::uint8_t*)>
void pack_words(const std::uint8_t* codes, std::int64_t count, Word* buffer) {
  constexpr int kStep = V::kLanes * V::kCodesPerWord;
  std::int64_t i = 0;
  for (; i + kStep <= count; i += kStep, buffer += V::kLanes) store(buffer, LoadWords(codes + i));
  if (i == count) return;
  const ZeroPadded<std::uint8_t, kStep> last(codes + i, count - i);
  store(buffer, LoadWords(last.elements));
}

template <class V>
void transpose(const Word* source, std::int64_t source_stride, std::int64_t rows,
               std::int64_t columns, Word* out, std::int64_t out_stride) {
  for (std::int64_t row = 0; row < rows; row += V::kLanes) {
    for (std::int64_t column = 0; column < columns; column += 4) {
      const Word* corner = source + row * source_stride + column;
      Bits<V> quads[4];
      for (int i = 0; i < 4; ++i) {
        quads[i] = V::load_quads(corner + i * source_stride, 4 * source_stride);
      }
      transpose_quads<V>(quads);
      for (int i = 0; i < 4; ++i) store(out + (column + i) * out_stride + row, quads[i]);
    }
  }
}

template <class V>
void finish_row(const RowEpilogue& epilogue, std::int64_t count, DType dtype, void* out) {
  dispatch_float(dtype, [=](auto format) {
    store_row<V>(format, out, count, [=](std::int64_t i) {
      const auto words = load<Bits<V>>(epilogue.sums + i);
      const Floats<V> sums = epilogue.sums_are_integers
                                 ? to_floats<V>(reinterpret_cast<Ints<V>>(words - epilogue.excess))
                                 : reinterpret_cast<Floats<V>>(words);
      return V::fused_multiply_add(splat<Floats<V>>(epilogue.a_scale),
                                   load<Floats<V>>(epilogue.weight_scales + i) * sums,
                                   load<Floats<V>>(epilogue.bias + i));
    });
  });
}

}  // namespace narrowbit::cpu
