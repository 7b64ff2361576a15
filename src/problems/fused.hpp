// The passes of narrowbit/fused.hpp. No size is 0.
#pragma once

#include <cstdint>

#include "formats/coding.hpp"
#include "narrowbit/fused.hpp"
#include "problems/matmul.hpp"
#include "problems/row_quantization.hpp"

namespace narrowbit {

struct TokenPlace {
  std::int64_t batch = 0;
  std::int64_t token = 0;
};

// Strides are in elements, and 0 where the operand is broadcast.
struct RowOperand {
  const void* data = nullptr;  // null if the operand is absent
  DType dtype = DType::Float32;
  std::int64_t batch_stride = 0;
  std::int64_t token_stride = 0;

  [[nodiscard]] NARROWBIT_INLINE const void* row(TokenPlace place) const {
    const std::int64_t offset = place.batch * batch_stride + place.token * token_stride;
    return static_cast<const char*>(data) + offset * (dtype == DType::Float32 ? 4 : 2);
  }
};

// A contiguous [rows, columns]. Values are first rounded to `rounding`.
struct TokenOutput {
  std::int64_t rows = 0;
  int columns = 0;
  DType rounding = DType::Float32;
  DType dtype = DType::Float32;
  void* data = nullptr;
  float* scales = nullptr;  // null unless `dtype` is a code's
};

NARROWBIT_INLINE Coding token_coding(float amax, DType code_dtype) {
  return symmetric_coding(amax, {code_dtype == DType::Int8 ? Int8::kMax : Fp8::kMax});
}

// Without `out.data`, only the sum is made.
struct Normalization {
  std::int64_t tokens = 0;
  RowOperand input;
  RowOperand branch;
  RowOperand gate;
  void* sum = nullptr;  // contiguous
  Norm kind = Norm::Rms;
  float epsilon = 0;
  RowOperand weight;
  RowOperand bias;
  RowOperand scale;
  RowOperand shift;
  TokenOutput out;
};

// The sum of a product that is its own branch: `addition` reads and writes the product's output.
struct AddedProduct {
  Matmul product;
  Normalization addition;
};

// Both activations are x * sigmoid(x * (linear + cubic * x * x)).
struct Activating {
  std::int64_t tokens = 0;
  int prefix_columns = 0;
  RowOperand prefix;
  RowOperand input;
  RowOperand times;
  float linear = 1;
  float cubic = 0;
  TokenOutput out;
};

// `activation` reads the two halves of the product's output. A kernel that does both at once writes
// its floats to the result, or for codes to the start of that output, where `coding` reads them.
struct GatedProduct {
  Matmul product;
  Activating activation;
  RowQuantization coding;
};

}  // namespace narrowbit
