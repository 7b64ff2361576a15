#include "ops/tokens.hpp"

#include <array>
#include <string>

#include "ops/heads.hpp"

namespace narrowbit::ops {

TokenShape token_shape(const Argument& argument) {
  const TensorView& view = argument.rank(1, 3).view();
  const auto size = [&](int from_end) {
    return view.rank < from_end ? 1 : view.shape[view.rank - from_end];
  };
  if (size(1) == 0 || size(1) % 8 != 0 || size(1) > kMaxTokenWidth) {
    argument.fail_shape("a last size that is a multiple of 8, up to " +
                        std::to_string(kMaxTokenWidth));
  }
  return {size(3), size(2), size(1)};
}

void check_rows(const Argument& argument) {
  const TensorView& view = argument.view();
  if (view.numel() == 0) return;
  const int last = view.rank - 1;
  if (view.strides[last] != 1) {
    argument.fail("a last stride of " + std::to_string(view.strides[last]), "1");
  }
  if (view.device.kind == DeviceKind::Cpu) return;
  auto steps = reinterpret_cast<std::uintptr_t>(view.data);
  for (int axis = 0; axis < last; ++axis) {
    if (view.shape[axis] > 1) steps |= view.strides[axis] * element_bytes(view.dtype);
  }
  const int needed = element_bytes(view.dtype) == 1 ? 8 : 16;
  if (steps % needed != 0) {
    argument.fail("misaligned rows", "them at multiples of " + std::to_string(needed) + " bytes");
  }
}

RowOperand as_row_operand(const Argument& argument, const TokenShape& shape) {
  const TokenShape own = token_shape(argument.dtype(kFloats));
  if (own.columns != shape.columns || (own.tokens != 1 && own.tokens != shape.tokens) ||
      (own.batch != 1 && own.batch != shape.batch)) {
    argument.fail_shape("to broadcast over batch and tokens to " +
                        shape_text(std::array{shape.batch, shape.tokens, shape.columns}));
  }
  check_rows(argument);
  const HeadTensor steps = as_heads(argument.view());
  return {steps.data, steps.dtype, steps.head_stride, steps.token_stride};
}

RowOperand optional_row_operand(Call& call, const char* name, const std::optional<TensorView>& view,
                                const TokenShape& shape) {
  return view ? as_row_operand(call(name, *view), shape) : RowOperand{};
}

Normalization as_input(const Argument& input) {
  const TokenShape shape = token_shape(input);
  Normalization problem;
  problem.tokens = shape.tokens;
  problem.input = as_row_operand(input, shape);
  problem.out = {shape.batch * shape.tokens, static_cast<int>(shape.columns), input->dtype};
  return problem;
}

Normalization as_addition(Call& call, const Argument& input, const Argument& branch,
                          const std::optional<TensorView>& gate) {
  const TokenShape shape = token_shape(input);
  Normalization problem = as_input(input);
  problem.branch = as_row_operand(branch.dtype(input->dtype).shaped_like(input), shape);
  problem.gate = optional_row_operand(call, "gate", gate, shape);
  return problem;
}

TokenOutput as_token_output(Call& call, const TokenResult& out, const Argument& input,
                            const TokenShape& shape) {
  const std::int64_t rows = shape.batch * shape.tokens;
  const Argument values = call("out", out.values).contiguous().apart_from(input);
  if (token_shape(values).columns != shape.columns) {
    values.fail_shape(std::to_string(shape.columns) + " columns");
  }
  check_rows(values.elements(rows * shape.columns));
  TokenOutput output{rows, static_cast<int>(shape.columns), input->dtype, values->dtype,
                     values->data};
  if (!out.scales) {
    values.dtype(input->dtype);
    return output;
  }
  values.dtype(kMatmulCodes);
  const Argument scales = call("scales", *out.scales).dtype(DType::Float32).elements(rows);
  output.scales =
      static_cast<float*>(scales.contiguous().apart_from(input).apart_from(values)->data);
  return output;
}

Activating as_activation(Call& call, const Argument& input, const ActivationOptions& options,
                         const TokenResult& out) {
  TokenShape shape = token_shape(input);
  Activating problem;
  problem.tokens = shape.tokens;
  problem.input = as_row_operand(input, shape);
  if (options.times) {
    const Argument times = call("times", *options.times).dtype(input->dtype).shaped_like(input);
    problem.times = as_row_operand(times, shape);
  }
  if (options.prefix) {
    const Argument prefix = call("prefix", *options.prefix).dtype(input->dtype);
    const TokenShape own = token_shape(prefix);
    if (own.batch != shape.batch || own.tokens != shape.tokens) {
      prefix.fail_shape("the batch and tokens of `input`");
    }
    problem.prefix = as_row_operand(prefix, own);
    problem.prefix_columns = static_cast<int>(own.columns);
    shape.columns += own.columns;
  }
  if (options.kind == Activation::GeluTanh) {
    problem.linear = 1.5957691216F;  // 2 sqrt(2 / pi)
    problem.cubic = 0.044715F * problem.linear;
  }
  problem.out = as_token_output(call, out, input, shape);
  check_outputs(call, out, [&](const Argument& output) {
    output.apart_from("times", options.times).apart_from("prefix", options.prefix);
  });
  return problem;
}

}  // namespace narrowbit::ops
