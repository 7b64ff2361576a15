// Quantizers from fp16, bf16 and fp32 to int8 and fp8. The dtype of `codes` picks the format.
// Every back end gives the same bits; docs/operations.md states the arithmetic.
#pragma once

#include <cstdint>
#include <optional>

#include "narrowbit/context.hpp"
#include "narrowbit/quantized_matrix.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

// How int8 codes are rounded. fp8 codes always round to nearest even.
enum class Rounding : std::uint8_t { NearestEven, Truncate };

struct RowOptions {
  // fp32 factors that multiply the input first. They broadcast against it, or with `expert_ids`
  // they are a table [experts, n].
  std::optional<TensorView> smoothing{};
  // int32 or int64, one for each row. A row whose id is outside the table is left unwritten.
  std::optional<TensorView> expert_ids{};
  // int32 [any]: translates each id before use. An id outside it also skips its row.
  std::optional<TensorView> expert_map{};
  // One int32 on the device: only the first `*row_limit * row_limit_factor` rows are written.
  std::optional<TensorView> row_limit{};
  std::int64_t row_limit_factor = 1;
  // Replaces the format's largest code (127, 448 or 240) in the scale.
  std::optional<float> max_code{};
  Rounding rounding = Rounding::NearestEven;
};

// One symmetric scale for each row of `input`, which is [m, n] or [m, k, n] with any strides.
// `codes` has the same shape. `scales` is contiguous fp32 of any shape, one element a row, and is
// filled in the order in which the rows of `codes` lie in memory.
void quantize_rows(const Context& context, const TensorView& input, const TensorView& codes,
                   const TensorView& scales, const RowOptions& options = {});

// The same with the scales given: fp32, broadcast against the input, with a last size of 1.
void quantize_rows_with_scales(const Context& context, const TensorView& input,
                               const TensorView& scales, const TensorView& codes,
                               const RowOptions& options = {});

enum class SlotOrder : std::uint8_t {
  TokenMajor,  // memory is [m, topk, n]
  SlotMajor,   // memory is [topk, m, n]
};

// Quantizes each token of `input` ([m, n] or [m, 1, n]) once for each of its `expert_ids`
// ([m, topk]), smoothed by that expert's row of `smoothing` ([experts, n]). `codes` and `scales`
// are contiguous buffers of any shape.
void quantize_topk(const Context& context, const TensorView& input, const TensorView& smoothing,
                   const TensorView& expert_ids, const TensorView& codes, const TensorView& scales,
                   SlotOrder order, Rounding rounding = Rounding::NearestEven);

// int8 with a scale and an int32 zero point for each row, laid out as in quantize_rows.
void quantize_rows_asymmetric(const Context& context, const TensorView& input,
                              const TensorView& codes, const TensorView& scales,
                              const TensorView& zero_points);

// One given scale, and for int8 an optional int32 zero point. Values out of range saturate.
void quantize_static(const Context& context, const TensorView& input, const TensorView& scale,
                     const std::optional<TensorView>& zero_point, const TensorView& codes);

struct GroupOptions {
  float min_amax = 1e-10F;
  bool power_of_two = false;  // round each scale up to a power of two
};

// One scale for each 128 columns of `input` [m, n]; `scales` is [m, ceil(n / 128)], with any
// strides.
void quantize_groups(const Context& context, const TensorView& input, const TensorView& codes,
                     const TensorView& scales, const GroupOptions& options = {});

// One scale for each 128x128 block of `input` [m, n]; `scales` is [ceil(m / 128), ceil(n / 128)].
void quantize_blocks(const Context& context, const TensorView& input, const TensorView& codes,
                     const TensorView& scales);

// One scale for all of `input` [m, n].
void quantize_tensor(const Context& context, const TensorView& input, const TensorView& codes,
                     const TensorView& scale);

// Writes the values of `matrix` to `out`, which is fp16, bf16 or fp32.
void dequantize(const Context& context, const QuantizedMatrix& matrix, const TensorView& out);

}  // namespace narrowbit
