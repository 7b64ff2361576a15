// Quantizers for the operands of attention, in SageAttention's formats. `attention` does not need
// them. Each `input` is fp16 or bf16 [batch, heads, tokens, channels] with any strides and 1 to
// kMaxHeadSize channels. If it is empty, nothing is written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "narrowbit/attention.hpp"
#include "narrowbit/context.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

struct TokenGroupOptions {
  std::int64_t group_size = 64;      // tokens that share a scale: 16, 32, 64 or 128
  std::optional<TensorView> mean{};  // [batch, heads, channels] in the input's dtype
  float factor = 1;                  // not with `mean`
  // The scales cover the tokens rounded up to this multiple of `group_size`.
  std::optional<std::int64_t> pad_to{};
};

// Quantizes (input - mean) * factor to int8 `codes` of the input's shape. `scales` is contiguous
// fp32 [batch, heads, groups].
void quantize_token_groups(const Context& context, const TensorView& input, const TensorView& codes,
                           const TensorView& scales, const TokenGroupOptions& options = {});

// Writes the mean over the tokens to `mean`, which is contiguous [batch, heads, channels] in the
// input's dtype, and the input less that mean to `smoothed`, which is fp16 of the input's shape.
void subtract_mean(const Context& context, const TensorView& input, const TensorView& smoothed,
                   const TensorView& mean);

struct ChannelOptions {
  float max_code = 448;  // what a channel's largest magnitude becomes
  // An output like `scales`. If it is given, each channel is quantized less its mean.
  std::optional<TensorView> means{};
};

// Quantizes each channel to fp8 `codes` [batch, heads, channels, tokens rounded up to 64], whose
// last stride is 1. Padding is 0, and each run of 16 holds its tokens in the order that the tensor
// cores read: 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15. `scales` is contiguous fp32 [batch, heads,
// channels].
void quantize_channels(const Context& context, const TensorView& input, const TensorView& codes,
                       const TensorView& scales, const ChannelOptions& options = {});

// The size of Context::workspace that `subtract_mean` and `quantize_channels` need. Any alignment
// will do.
std::size_t subtract_mean_workspace_bytes(const TensorView& input);
std::size_t quantize_channels_workspace_bytes(const TensorView& input);

}  // namespace narrowbit
