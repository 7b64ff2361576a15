// Every problem, computed straight from its scalar definition.
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "narrowbit/runtime.hpp"

namespace narrowbit::cpu {
namespace {

using std::int64_t;

float element(const Matrix& matrix, int64_t row, int64_t column) {
  const int64_t at = matrix.offset(row, column);
  if (element_bytes(matrix.dtype) > 1) return load_float(matrix.data, matrix.dtype, at);
  return decode_code(static_cast<const std::uint8_t*>(matrix.data)[at], matrix.dtype);
}

float raised(float amax, float value) {
  return float_from_bits(larger(magnitude_bits(amax), magnitude_bits(value)));
}

template <class Sum>
Sum dot(const float* a, const float* b, int64_t count) {
  Sum lanes[16] = {};
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    for (int j = 0; j < 16; ++j) lanes[j] += static_cast<Sum>(a[i + j] * b[i + j]);
  }
  Sum sum = 0;
  for (; i < count; ++i) sum += static_cast<Sum>(a[i] * b[i]);
  for (const Sum lane : lanes) sum += lane;
  return sum;
}

}  // namespace

void run(const RowQuantization& p) {
  parallel_for(p.active_rows(), elementwise_grain(p.columns), [&](int64_t begin, int64_t end) {
    std::vector<float> values(p.columns);
    for (int64_t number = begin; number < end; ++number) {
      const RowIndex row = p.index(number);
      const int64_t expert = p.expert(row);
      if (expert < 0) continue;
      const float* smoothing = p.smoothing_row(row, expert);
      RowRange range;
      for (int64_t c = 0; c < p.columns; ++c) {
        float value = load_float(p.input.data, p.input_dtype,
                                 p.input.offset(row) + c * p.input.column_stride);
        if (smoothing != nullptr) value *= smoothing[c * p.smoothing.column_stride];
        values[c] = value;
        range = {raised(range.amax, value), c == 0 ? value : smaller(range.low, value),
                 c == 0 ? value : larger(range.high, value)};
      }
      const Coding coding = p.coding(row, range);
      for (int64_t c = 0; c < p.columns; ++c) {
        p.codes.data[p.codes.offset(row) + c * p.codes.column_stride] =
            encode_value(values[c], coding, p.code_dtype, p.truncates);
      }
      p.store_scale(row, coding);
    }
  });
}

void run(const BlockQuantization& p) {
  for (int64_t top = 0; top < p.rows; top += 128) {
    for (int64_t left = 0; left < p.columns; left += 128) {
      const int64_t bottom = smaller(p.rows, top + 128);
      const int64_t right = smaller(p.columns, left + 128);
      float amax = 0;
      for (int64_t r = top; r < bottom; ++r) {
        for (int64_t c = left; c < right; ++c) amax = raised(amax, element(p.input, r, c));
      }
      const Coding coding = symmetric_coding(amax, p.formula);
      static_cast<float*>(p.scales.data)[p.scales.offset(top / 128, left / 128)] = coding.scale;
      for (int64_t r = top; r < bottom; ++r) {
        for (int64_t c = left; c < right; ++c) {
          static_cast<std::uint8_t*>(p.codes.data)[p.codes.offset(r, c)] =
              encode_value(element(p.input, r, c), coding, p.codes.dtype, false);
        }
      }
    }
  }
}

void run(const TensorScale& p) {
  float amax = 0;
  for (int64_t r = 0; r < p.rows; ++r) {
    for (int64_t c = 0; c < p.columns; ++c) amax = raised(amax, element(p.input, r, c));
  }
  *p.scale = symmetric_coding(amax, p.formula).scale;
}

void run(const Dequantization& p) {
  for (int64_t r = 0; r < p.rows; ++r) {
    for (int64_t c = 0; c < p.columns; ++c) {
      store_float(p.out.data, p.out.dtype, p.out.offset(r, c), p.value(r, c));
    }
  }
}

void run(const Matmul& p) {
  const auto decode = [&](const Matrix& matrix, const ScaleGrid& scales, int64_t row, float* out) {
    for (int64_t c = 0; c < p.k; ++c) {
      out[c] = element(matrix, row, c) * (p.scales_vary_along_k() ? scales.at(row, c / 128) : 1);
    }
  };
  std::vector<float> a(p.m * p.k);
  for (int64_t r = 0; r < p.m; ++r) decode(p.a, p.a_scales, r, a.data() + r * p.k);
  parallel_for(p.n, elementwise_grain(p.m * p.k), [&](int64_t begin, int64_t end) {
    std::vector<float> weights(p.k);
    for (int64_t c = begin; c < end; ++c) {
      decode(p.weight, p.weight_scales, c, weights.data());
      for (int64_t r = 0; r < p.m; ++r) {
        const float* row = a.data() + r * p.k;
        store_float(p.out.data, p.out.dtype, p.out.offset(r, c),
                    p.a.dtype == DType::Int8
                        ? p.result(r, c, dot<std::int32_t>(row, weights.data(), p.k))
                        : p.result(r, c, dot<float>(row, weights.data(), p.k)));
      }
    }
  });
}

void run(const ColumnAmax& p) {
  for (int64_t r = 0; r < p.rows; ++r) {
    for (int64_t c = 0; c < p.columns; ++c) p.amax[c] = raised(p.amax[c], element(p.input, r, c));
  }
}

void run(const SquaredError& p) {
  for (int64_t r = 0; r < p.rows; ++r) {
    for (int64_t c = 0; c < p.columns; ++c) {
      const double reference = element(p.reference, r, c);
      const double error = element(p.candidate, r, c) - reference;
      p.sums[0] += error * error;
      p.sums[1] += reference * reference;
    }
  }
}

void run(const RowSums& p) {
  for (int64_t r = 0; r < p.rows; ++r) {
    std::int32_t sum = 0;
    for (int64_t c = 0; c < p.columns; ++c) sum += static_cast<int>(element(p.codes, r, c));
    p.sums[r] = sum;
  }
}

std::string kernel_name(const Matmul& /*problem*/) { return "portable scalar"; }

}  // namespace narrowbit::cpu
