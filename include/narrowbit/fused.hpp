// The passes between a transformer's matrix products, each in one kernel.
//
// They compute in fp32 and round once, to the input's dtype. Tokens are [batch, tokens, n] or
// [tokens, n], where n is a multiple of 8 up to kMaxTokenWidth. The last dimension of every operand
// is contiguous, and on a GPU each of its rows starts at a multiple of 16 bytes.
#pragma once

#include <cstdint>
#include <optional>

#include "narrowbit/context.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

inline constexpr std::int64_t kMaxTokenWidth = 32768;

// Contiguous. Without `scales`, floats of the input's dtype. With them, one fp32 for each token,
// the int8 or fp8 codes that quantize_rows would make of those floats.
struct TokenResult {
  TensorView values;
  std::optional<TensorView> scales{};
};

// sum = input + gate * values. `gate` has any float dtype, and broadcasts over batch and tokens.
struct Branch {
  TensorView values;
  std::optional<TensorView> gate{};
  TensorView sum;  // contiguous
};

void add_gated(const Context& context, const TensorView& input, const Branch& branch);

enum class Norm : std::uint8_t { Rms, Layer };

// The four vectors are like Branch::gate.
struct NormOptions {
  Norm kind = Norm::Rms;
  float epsilon = 1e-6F;
  std::optional<TensorView> weight{};
  std::optional<TensorView> bias{};
  std::optional<TensorView> scale{};
  std::optional<TensorView> shift{};
  std::optional<Branch> branch{};
};

// (norm(x) * weight + bias) * (1 + scale) + shift, where x is the input, or the branch's sum.
void normalize(const Context& context, const TensorView& input, const NormOptions& options,
               const TokenResult& out);

enum class Activation : std::uint8_t { Silu, GeluTanh };

struct ActivationOptions {
  Activation kind = Activation::Silu;
  std::optional<TensorView> times{};
  std::optional<TensorView> prefix{};
};

// Each token of the result is its `prefix`, followed by activation(input) * times.
void activate(const Context& context, const TensorView& input, const ActivationOptions& options,
              const TokenResult& out);

}  // namespace narrowbit
