#include "support/tensor.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace narrowbit::test {
namespace {

constexpr std::uint8_t kNanByte = 0xFF;
constexpr std::uint8_t kPoisonByte = 0xA5;
constexpr int kOutputMargin = 128;  // two of the widest vectors

}  // namespace

double noise(std::int64_t row, std::int64_t column, std::uint64_t seed) {
  std::uint64_t state = (seed << 48) + (static_cast<std::uint64_t>(row) << 24) + column + 1;
  for (int round = 0; round < 3; ++round) state = (state ^ (state >> 29)) * 0x9E3779B97F4A7C15;
  return static_cast<double>(state >> 11) * 0x1p-52 - 1;
}

Tensor::Tensor(DType dtype, const Shape& shape, Layout layout, std::uint8_t filler, int margin)
    : filler_(filler) {
  view_.dtype = dtype;
  view_.rank = static_cast<int>(shape.size());
  std::int64_t stride = layout == Layout::Spread ? 2 : 1;
  std::int64_t extent = 1;
  for (int i = 0; i < view_.rank; ++i) {
    const int axis = layout == Layout::Transposed ? i : view_.rank - 1 - i;
    view_.shape[axis] = shape[axis];
    view_.strides[axis] = stride;
    extent += (shape[axis] - 1) * stride;
    stride = stride * std::max<std::int64_t>(shape[axis], 1) + (layout == Layout::Padded ? 3 : 0);
  }
  if (view_.numel() == 0) extent = 0;
  start_ = margin + (layout == Layout::Padded ? element_bytes(dtype) : 0);
  bytes_.assign(start_ + extent * element_bytes(dtype) + margin, filler);
  view_.data = bytes_.data() + start_;
}

Tensor Tensor::input(DType dtype, const Shape& shape, const Values& values, Layout layout) {
  Tensor tensor(dtype, shape, layout, kNanByte, 0);
  for (std::int64_t row = 0; row < tensor.rows(); ++row) {
    for (std::int64_t column = 0; column < tensor.columns(); ++column) {
      tensor.set(row, column, values(row, column));
    }
  }
  return tensor;
}

Tensor Tensor::vector(DType dtype, const std::vector<double>& values) {
  return input(dtype, {std::ssize(values)}, [&](auto, auto column) { return values[column]; });
}

Tensor Tensor::output(DType dtype, const Shape& shape, Layout layout) {
  return {dtype, shape, layout, kPoisonByte, kOutputMargin};
}

std::int64_t Tensor::rows() const {
  std::int64_t rows = 1;
  for (int axis = 0; axis + 1 < view_.rank; ++axis) rows *= view_.shape[axis];
  return rows;
}

std::int64_t Tensor::byte_offset(std::int64_t row, std::int64_t column) const {
  std::int64_t offset = column * view_.strides[view_.rank - 1];
  for (int axis = view_.rank - 2; axis > 0; --axis) {
    offset += row % view_.shape[axis] * view_.strides[axis];
    row /= view_.shape[axis];
  }
  if (view_.rank > 1) offset += row * view_.strides[0];
  return start_ + offset * element_bytes(dtype());
}

// Assumes a little-endian host, as does set_bits.
double Tensor::at(std::int64_t row, std::int64_t column) const {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &bytes_[byte_offset(row, column)], element_bytes(dtype()));
  return decode(bits, dtype());
}

void Tensor::set(std::int64_t row, std::int64_t column, double value) {
  set_bits(row, column, encode(value, dtype()));
}

void Tensor::set_bits(std::int64_t row, std::int64_t column, std::uint32_t bits) {
  std::memcpy(&bytes_[byte_offset(row, column)], &bits, element_bytes(dtype()));
}

double Tensor::poison() const {
  return decode(filler_ * 0x01010101U >> (32 - 8 * element_bytes(dtype())), dtype());
}

testing::AssertionResult Tensor::holds(const Values& expected) const {
  return compare(expected, nullptr);
}

testing::AssertionResult Tensor::is_near(const Values& expected, const Values& tolerance) const {
  return compare(expected, &tolerance);
}

testing::AssertionResult Tensor::compare(const Values& expected, const Values* tolerance) const {
  std::vector<std::uint8_t> surroundings = bytes_;
  for (std::int64_t row = 0; row < rows(); ++row) {
    for (std::int64_t column = 0; column < columns(); ++column) {
      const double actual = at(row, column);
      const double wanted = expected(row, column);
      const bool matches = tolerance == nullptr || !std::isfinite(wanted)
                               ? identical(actual, rounded(wanted, dtype()))
                               : std::abs(actual - wanted) <= (*tolerance)(row, column);
      if (!matches) {
        return testing::AssertionFailure() << describe(*this) << " has " << actual << " at (" << row
                                           << ", " << column << "), not " << wanted;
      }
      std::memset(&surroundings[byte_offset(row, column)], filler_, element_bytes(dtype()));
    }
  }
  if (std::ranges::count(surroundings, filler_) != std::ssize(surroundings)) {
    return testing::AssertionFailure() << "memory around " << describe(*this) << " was written";
  }
  return testing::AssertionSuccess();
}

bool Tensor::is_untouched() const {
  return std::ranges::count(bytes_, filler_) == std::ssize(bytes_);
}

std::string describe(const Tensor& tensor) {
  const TensorView& view = tensor.view();
  std::string text = to_string(view.dtype);
  for (int axis = 0; axis < view.rank; ++axis) {
    text +=
        " [" + std::to_string(view.shape[axis]) + " by " + std::to_string(view.strides[axis]) + "]";
  }
  return text;
}

}  // namespace narrowbit::test
