// From the arguments of the fused passes to the operands that kernels take.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/checks.hpp"
#include "problems/fused.hpp"

namespace narrowbit::ops {

struct TokenShape {
  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  std::int64_t columns = 0;
};

// Of one to three dimensions, which are taken as the last ones.
TokenShape token_shape(const Argument& argument);

// Rows are contiguous, and on a GPU start at multiples of 16 bytes.
void check_rows(const Argument& argument);

// Floats that broadcast to `shape` over batch and tokens.
RowOperand as_row_operand(const Argument& argument, const TokenShape& shape);
RowOperand optional_row_operand(Call& call, const char* name, const std::optional<TensorView>& view,
                                const TokenShape& shape);

// These two have neither a norm nor an output yet.
Normalization as_input(const Argument& input);
Normalization as_addition(Call& call, const Argument& input, const Argument& branch,
                          const std::optional<TensorView>& gate);

// `input` sets the rounding.
TokenOutput as_token_output(Call& call, const TokenResult& out, const Argument& input,
                            const TokenShape& shape);

Activating as_activation(Call& call, const Argument& input, const ActivationOptions& options,
                         const TokenResult& out);

// Calls `check` with each tensor of the result.
template <class Check>
void check_outputs(Call& call, const TokenResult& out, Check check) {
  check(call("out", out.values));
  if (out.scales) check(call("scales", *out.scales));
}

}  // namespace narrowbit::ops
