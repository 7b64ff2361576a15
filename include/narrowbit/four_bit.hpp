// 4-bit weights, in the bytes that checkpoints hold: bitsandbytes' for NF4 and FP4, and
// compressed-tensors' for the others. docs/four-bit.md states the arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "narrowbit/context.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

enum class FourBitFormat : std::uint8_t {
  Nf4,   // the earlier of two codes is a byte's high half
  Fp4,   // the same; this is bitsandbytes' table, not E2M1
  Int4,  // the earlier code is the low half, and stands for code - 8
  // These two can be decoded and multiplied, but not quantized to.
  Mxfp4,  // the earlier code is the low half, and is E2M1; scale byte e stands for 2^(e - 127)
  Nvfp4,  // the same codes; a block's scale is an fp8 number times `global_scale`
};

// Double quantization: scale i is table[byte i] * scales[i / block_size] + offset.
struct NestedScales {
  TensorView table;               // fp32 [256]
  TensorView scales;              // fp32
  TensorView offset;              // one fp32
  std::int64_t block_size = 256;  // a power of two; 256 to quantize
};

// A [rows, columns] matrix in row-major order, two codes a byte. Each run of `block_size` values
// shares a scale. All tensors are contiguous, and of any shape unless one is given.
//
//              NF4 and FP4                          int4
//   codes      uint8                                int32 [rows, columns / 8]
//   scales     fp32, or uint8 if nested             fp16, bf16 or fp32 [rows, columns / block_size]
//   blocks     cross rows; the last may be short    divide a row
//
//              MXFP4                                NVFP4
//   codes      uint8 [rows, columns / 2]            the same
//   scales     uint8 [rows, columns / 32]           fp8 [rows, columns / 16]
//   blocks     of 32, divide a row                  of 16, divide a row
struct FourBitMatrix {
  FourBitFormat format = FourBitFormat::Nf4;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t block_size = 64;  // a power of two, from 32 to 4096; 16 for NVFP4
  TensorView codes;
  TensorView scales;
  std::optional<NestedScales> nested{};  // NF4 and FP4 only
  // int4 only: int32 [ceil(rows / 8), columns / block_size], eight rows' codes in a word.
  std::optional<TensorView> zero_points{};
  std::optional<TensorView> global_scale{};  // NVFP4 only, which needs it: one fp32
};

// Fills every tensor of `out`, which has no zero points, from the contiguous floats of `input`.
void quantize_4bit(const Context& context, const TensorView& input, const FourBitMatrix& out);

// The size of Context::workspace that `quantize_4bit` needs. Any alignment will do.
std::size_t quantize_4bit_workspace_bytes(const FourBitMatrix& out);

// `out` is contiguous fp16, bf16 or fp32, of any shape.
void dequantize_4bit(const Context& context, const FourBitMatrix& matrix, const TensorView& out);

// Writes what each code stands for to `out`, fp32 [16], as bitsandbytes stores it: with no -0.
void write_4bit_table(const Context& context, FourBitFormat format, const TensorView& out);

// out[..., rows] = input[..., columns] * weight^T + bias, with no float copy of the weight.
// The leading dimensions of `input` and of `out` must be viewable as one.
void linear_4bit(const Context& context, const TensorView& input, const FourBitMatrix& weight,
                 const std::optional<TensorView>& bias, const TensorView& out);

// Names the kernel that `linear_4bit` would run for these arguments, and runs nothing.
std::string linear_4bit_kernel(const TensorView& input, const FourBitMatrix& weight,
                               const TensorView& out);

// Whether `dequantize_4bit` and a tuned float product, such as cuBLAS's, would take less time than
// `linear_4bit`. Never on a CPU.
bool dequantizing_is_faster(const TensorView& input, const FourBitMatrix& weight,
                            const TensorView& out);

}  // namespace narrowbit
