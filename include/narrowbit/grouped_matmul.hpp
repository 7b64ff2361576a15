// The product of a mixture-of-experts layer, in which each row chooses its weight.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "narrowbit/context.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

// Tokens, and the experts that each goes to.
struct RoutedTokens {
  TensorView values;                   // [tokens, K]: floats, or codes of the weights' dtype
  std::optional<TensorView> scales{};  // for codes only; shaped as a QuantizedMatrix's
  TensorView expert_ids;               // contiguous int32 or int64, [tokens] or [tokens, routes]
};

// The weights of 1 to 4096 experts. The first two dimensions of each tensor must be viewable as
// one.
//
// `scales` is fp32, and its shape gives their granularity:
//   [E, N, 1]                          one for each output channel
//   [E, N, ceil(K / 128)]              one for each 128 columns of a channel
//   [E, N / 128, ceil(K / 128)]        one for each 128x128 block, where 128 divides N
struct ExpertWeights {
  TensorView codes;  // int8 or fp8 [E, N, K]
  TensorView scales;
  std::optional<TensorView> bias{};  // fp16, bf16 or fp32 [E, N]
};

// out[token, route] = values[token] * weight[id]^T + bias[id], for id = expert_ids[token, route],
// with the arithmetic and the limits of `scaled_matmul`, or for floats of a weight-only `linear`.
// An id outside [0, E) gives a row of zeros. `out` has a row of N floats for each id.
void grouped_matmul(const Context& context, const RoutedTokens& a, const ExpertWeights& weight,
                    const TensorView& out);

// The size of Context::workspace that `grouped_matmul` needs. Any alignment will do.
std::size_t grouped_matmul_workspace_bytes(const RoutedTokens& a, const ExpertWeights& weight,
                                           const TensorView& out);

// Names the kernel that `grouped_matmul` would run for these arguments, and runs nothing.
std::string grouped_matmul_kernel(const RoutedTokens& a, const ExpertWeights& weight,
                                  const TensorView& out);

}  // namespace narrowbit
