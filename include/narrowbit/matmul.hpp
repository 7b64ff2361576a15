// Matrix products on 8-bit operands. Weights are [N, K], as in a linear layer, so each product is
// out[M, N] = a[M, K] * weight^T + bias. `out` and `bias` are fp16, bf16 or fp32.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "narrowbit/context.hpp"
#include "narrowbit/fused.hpp"
#include "narrowbit/quantized_matrix.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

// The longest int8 dot product whose int32 sum cannot wrap.
inline constexpr std::int64_t kMaxInt8Depth = 131071;

// Both operands are int8 or both are fp8. Scales that vary along K need fp8.
void scaled_matmul(const Context& context, const QuantizedMatrix& a, const QuantizedMatrix& weight,
                   const std::optional<TensorView>& bias, const TensorView& out);

// Tokens as in fused.hpp, with the dtype and the shape of the output.
struct Residual {
  TensorView input;
  std::optional<TensorView> gate{};
};

// What add_gated makes of the residual and that product, into a contiguous `out`.
void scaled_matmul(const Context& context, const QuantizedMatrix& a, const QuantizedMatrix& weight,
                   const std::optional<TensorView>& bias, const Residual& residual,
                   const TensorView& out);

// What activate makes of that product's first N / 2 columns, times the others. `scratch` is
// contiguous, has the product's shape and dtype, and holds nothing of use afterwards.
void gated_matmul(const Context& context, const QuantizedMatrix& a, const QuantizedMatrix& weight,
                  const std::optional<TensorView>& bias, Activation kind, const TensorView& scratch,
                  const TokenResult& out);

// What a linear layer does to its input. Codes take the weight's format.
enum class ActivationScheme : std::uint8_t {
  Float,     // nothing: weight-only
  PerToken,  // quantize_rows
  Static,    // quantize_static with `input_scale`
  PerGroup,  // quantize_groups
};

struct LinearLayer {
  QuantizedMatrix weight;
  ActivationScheme activations = ActivationScheme::PerToken;
  std::optional<TensorView> input_scale{};
  std::optional<TensorView> bias{};
};

// Quantizes `input` [..., K] and multiplies it by the layer's weight into `out` [..., N].
// The leading dimensions of each must be viewable as one.
void linear(const Context& context, const TensorView& input, const LinearLayer& layer,
            const TensorView& out);

// The size of Context::workspace that `linear` needs. Any alignment will do.
std::size_t linear_workspace_bytes(const TensorView& input, const LinearLayer& layer);

// Names the kernel that `linear` would run for these arguments, and runs nothing.
std::string linear_kernel(const TensorView& input, const LinearLayer& layer, const TensorView& out);

}  // namespace narrowbit
