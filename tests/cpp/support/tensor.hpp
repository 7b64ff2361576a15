// Tensors for tests, in awkward layouts and surrounded by bytes that show a stray access.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "narrowbit/tensor.hpp"
#include "support/reference.hpp"

namespace narrowbit::test {

enum class Layout : std::uint8_t {
  Dense,
  Padded,      // a gap after each row, and a start that is aligned only to one element
  Transposed,  // the first axis is the contiguous one
  Spread,      // a gap after each element
};

inline constexpr Layout kLayouts[] = {Layout::Dense, Layout::Padded, Layout::Transposed,
                                      Layout::Spread};

using Shape = std::vector<std::int64_t>;

// The value of an element. Leading axes count as one row index, in row-major order.
using Values = std::function<double(std::int64_t row, std::int64_t column)>;

// Reproducible values in [-1, 1).
double noise(std::int64_t row, std::int64_t column, std::uint64_t seed);

class Tensor {
 public:
  // Gaps read as NaN. The memory ends with the last element, so a sanitizer sees reads beyond it.
  static Tensor input(DType dtype, const Shape& shape, const Values& values,
                      Layout layout = Layout::Dense);
  static Tensor vector(DType dtype, const std::vector<double>& values);
  // Elements, gaps and a margin at both ends hold a poison byte.
  static Tensor output(DType dtype, const Shape& shape, Layout layout = Layout::Dense);

  Tensor(Tensor&&) = default;
  Tensor& operator=(Tensor&&) = default;
  Tensor(const Tensor&) = delete;  // the view points into `bytes_`
  Tensor& operator=(const Tensor&) = delete;
  ~Tensor() = default;

  operator const TensorView&() const { return view_; }  // NOLINT(google-explicit-constructor)
  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] DType dtype() const { return view_.dtype; }
  [[nodiscard]] std::int64_t rows() const;
  [[nodiscard]] std::int64_t columns() const { return view_.shape[view_.rank - 1]; }

  [[nodiscard]] double at(std::int64_t row, std::int64_t column) const;
  [[nodiscard]] float float_at(std::int64_t row, std::int64_t column) const {
    return static_cast<float>(at(row, column));
  }
  void set(std::int64_t row, std::int64_t column, double value);
  void set_bits(std::int64_t row, std::int64_t column, std::uint32_t bits);
  // What an element that was never written reads as.
  [[nodiscard]] double poison() const;

  // Each element is `expected` rounded to the dtype, and nothing around them was written.
  [[nodiscard]] testing::AssertionResult holds(const Values& expected) const;
  // The same within `tolerance`; NaN must meet NaN.
  [[nodiscard]] testing::AssertionResult is_near(const Values& expected,
                                                 const Values& tolerance) const;
  [[nodiscard]] bool is_untouched() const;

 private:
  Tensor(DType dtype, const Shape& shape, Layout layout, std::uint8_t filler, int margin);

  [[nodiscard]] std::int64_t byte_offset(std::int64_t row, std::int64_t column) const;
  [[nodiscard]] testing::AssertionResult compare(const Values& expected,
                                                 const Values* tolerance) const;

  std::vector<std::uint8_t> bytes_;
  std::int64_t start_ = 0;
  std::uint8_t filler_;
  TensorView view_;
};

// For failure messages.
std::string describe(const Tensor& tensor);

}  // namespace narrowbit::test
