// 4-bit values as kernels see them, and the ways there and back. Pointers have only the alignment
// of their element type.
#pragma once

#include <cstdint>

#include "formats/codes.hpp"
#include "formats/floats.hpp"
#include "formats/four_bit.hpp"

namespace narrowbit {

// Values are numbered in row-major order, and so are their blocks.
struct FourBitValues {
  const std::uint8_t* codes = nullptr;
  const void* scales = nullptr;
  const float* nested_table = nullptr;
  const float* nested_scales = nullptr;
  const float* nested_offset = nullptr;
  const float* global_scale = nullptr;  // of NVFP4
  const std::uint32_t* zero_points = nullptr;
  std::int64_t blocks_per_row = 0;  // of int4
  int block_shift = 0;              // log2 of the block size
  int nested_shift = 0;
  DType scale_dtype = DType::Float32;  // UInt8 if nested or MXFP4, fp8 if NVFP4
  FourBitFormat format = FourBitFormat::Nf4;
  FourBitTable table{};

  [[nodiscard]] NARROWBIT_INLINE bool is_nested() const {
    return scale_dtype == DType::UInt8 && format != FourBitFormat::Mxfp4;
  }

  [[nodiscard]] NARROWBIT_INLINE bool high_first() const {
    return format == FourBitFormat::Nf4 || format == FourBitFormat::Fp4;
  }

  [[nodiscard]] NARROWBIT_INLINE int code(std::int64_t index) const {
    return codes[index >> 1] >> (((index & 1) == 0) == high_first() ? 4 : 0) & 15;
  }

  [[nodiscard]] NARROWBIT_INLINE float scale(std::int64_t block) const {
    const auto* bytes = static_cast<const std::uint8_t*>(scales);
    if (format == FourBitFormat::Mxfp4) return decode_e8m0(bytes[block]);
    if (format == FourBitFormat::Nvfp4) return Fp8::decode(bytes[block]) * *global_scale;
    if (!is_nested()) return load_float(scales, scale_dtype, block);
    return nested_table[bytes[block]] * nested_scales[block >> nested_shift] + *nested_offset;
  }

  [[nodiscard]] NARROWBIT_INLINE float zero_point(std::int64_t block) const {
    if (zero_points == nullptr) return 0;
    const std::int64_t row = block / blocks_per_row;
    const std::uint32_t word = zero_points[row / 8 * blocks_per_row + block % blocks_per_row];
    return static_cast<float>(static_cast<int>(word >> (row % 8 * 4) & 15) - 8);
  }

  [[nodiscard]] NARROWBIT_INLINE float value(std::int64_t index) const {
    const std::int64_t block = index >> block_shift;
    return (table.at[code(index)] - zero_point(block)) * scale(block);
  }
};

// Not empty. NaN counts as a block's largest magnitude. After an odd `count`, the last half byte
// holds the code that a value of 0 would get.
struct FourBitQuantization {
  std::int64_t count = 0;
  const void* input = nullptr;
  DType input_dtype = DType::Float32;
  std::uint8_t* codes = nullptr;
  void* scales = nullptr;
  DType scale_dtype = DType::Float32;
  int block_shift = 0;
  FourBitFormat format = FourBitFormat::Nf4;
  FourBitTable thresholds{};
};

// Double quantization of `count` scales, which is not 0:
//   *offset          their mean, summed in double, with those that are not finite taken as 0
//   nested_scales    the largest magnitude of scale - offset, in each run of kNestedBlockSize
//   codes            encode_nested((scale - offset) * reciprocal_or_zero(nested scale), table)
struct ScaleNesting {
  static constexpr int kPartialSums = 256;

  std::int64_t count = 0;
  const float* scales = nullptr;
  const float* table = nullptr;
  double* partial_sums = nullptr;  // scratch
  std::uint8_t* codes = nullptr;
  float* nested_scales = nullptr;
  float* offset = nullptr;
};

// Not empty.
struct FourBitDequantization {
  std::int64_t count = 0;
  FourBitValues values;
  void* out = nullptr;
  DType out_dtype = DType::Float32;
};

// Puts constants on a device without a copy from the host, which would synchronise.
struct TableFill {
  int count = 0;
  float* out = nullptr;
  NestedTable values{};
};

}  // namespace narrowbit
