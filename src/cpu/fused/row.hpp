// One token's floats, on their way from the operands to the result.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/scratch.hpp"
#include "problems/fused.hpp"

namespace narrowbit::cpu {

// One object serves one thread.
class Row {
 public:
  explicit Row(int columns) : columns_(columns), values_(columns), other_(columns) {}

  [[nodiscard]] float* data() const { return values_.data(); }

  void load(const RowOperand& rows, TokenPlace place) { load(rows.row(place), rows.dtype); }
  void load(const void* source, DType dtype);
  // These do nothing for an operand that is absent.
  void add(const RowOperand& rows, TokenPlace place);
  void multiply(const RowOperand& rows, TokenPlace place, float offset = 0);
  void normalize(Norm kind, float epsilon);

  void store(void* out, DType dtype) const;
  // Returns the scale.
  float store_codes(void* out, DType rounding, DType code_dtype);
  void store(const TokenOutput& out, std::int64_t row);

 private:
  const float* decode_other(const RowOperand& rows, TokenPlace place);

  const Kernels& kernels_ = active_kernels();
  int columns_;
  Scratch<float> values_;
  Scratch<float> other_;
};

}  // namespace narrowbit::cpu
