#include "cpu/fused/row.hpp"

#include <cmath>
#include <cstddef>

namespace narrowbit::cpu {
namespace {

// Eight chains, which the compiler keeps in vectors.
template <class Term>
float mean_of(const float* values, int count, Term term) {
  float partials[8] = {};
  for (int i = 0; i < count; i += 8) {
    for (int lane = 0; lane < 8; ++lane) partials[lane] += term(values[i + lane]);
  }
  float sum = 0;
  for (const float partial : partials) sum += partial;
  return sum / static_cast<float>(count);
}

}  // namespace

void Row::load(const void* source, DType dtype) {
  kernels_.decode(source, dtype, columns_, 0, 1, data());
}

const float* Row::decode_other(const RowOperand& rows, TokenPlace place) {
  kernels_.decode(rows.row(place), rows.dtype, columns_, 0, 1, other_.data());
  return other_.data();
}

void Row::add(const RowOperand& rows, TokenPlace place) {
  if (rows.data == nullptr) return;
  const float* terms = decode_other(rows, place);
  float* values = data();
  for (int i = 0; i < columns_; ++i) values[i] += terms[i];
}

void Row::multiply(const RowOperand& rows, TokenPlace place, float offset) {
  if (rows.data == nullptr) return;
  const float* factors = decode_other(rows, place);
  float* values = data();
  for (int i = 0; i < columns_; ++i) values[i] *= factors[i] + offset;
}

void Row::normalize(Norm kind, float epsilon) {
  float* values = data();
  const float mean = kind == Norm::Layer ? mean_of(values, columns_, [](float x) { return x; }) : 0;
  const float variance =
      mean_of(values, columns_, [mean](float x) { return (x - mean) * (x - mean); });
  const float factor = 1 / std::sqrt(variance + epsilon);
  for (int i = 0; i < columns_; ++i) values[i] = (values[i] - mean) * factor;
}

void Row::store(void* out, DType dtype) const { kernels_.narrow(data(), columns_, dtype, out); }

float Row::store_codes(void* out, DType rounding, DType code_dtype) {
  store(other_.data(), rounding);
  const std::uint32_t amax = kernels_.smooth(other_.data(), rounding, nullptr, columns_, data());
  const Coding coding = token_coding(float_from_bits(amax), code_dtype);
  kernels_.encode(data(), columns_, coding, code_dtype, false, static_cast<std::uint8_t*>(out));
  return coding.scale;
}

void Row::store(const TokenOutput& out, std::int64_t row) {
  void* target = static_cast<std::byte*>(out.data) + row * columns_ * element_bytes(out.dtype);
  if (out.scales == nullptr) {
    store(target, out.dtype);
  } else {
    out.scales[row] = store_codes(target, out.rounding, out.dtype);
  }
}

}  // namespace narrowbit::cpu
