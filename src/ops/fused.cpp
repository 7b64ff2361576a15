#include "narrowbit/fused.hpp"

#include <string>

#include "ops/operands.hpp"
#include "ops/tokens.hpp"

namespace narrowbit {

using ops::Argument;
using ops::Call;
using ops::TokenShape;

namespace {

Normalization with_branch(Call& call, const Argument& input, const std::optional<Branch>& branch) {
  if (!branch) return ops::as_input(input);
  const Argument values = call("branch", branch->values);
  Normalization problem = ops::as_addition(call, input, values, branch->gate);
  const Argument sum = call("sum", branch->sum).dtype(input->dtype).shaped_like(input);
  ops::check_rows(sum.contiguous().apart_from(input).apart_from(values));
  problem.sum = sum.apart_from("gate", branch->gate)->data;
  return problem;
}

void keep_apart_from_terms(const Argument& output, const NormOptions& options) {
  output.apart_from("weight", options.weight).apart_from("bias", options.bias);
  output.apart_from("scale", options.scale).apart_from("shift", options.shift);
}

}  // namespace

void add_gated(const Context& context, const TensorView& input, const Branch& branch) {
  Call call("add_gated");
  const Normalization problem = with_branch(call, call("input", input), branch);
  if (problem.out.rows > 0) ops::run(problem, call.device(), context);
}

void normalize(const Context& context, const TensorView& input_view, const NormOptions& options,
               const TokenResult& out) {
  Call call("normalize");
  const Argument input = call("input", input_view);
  const TokenShape shape = ops::token_shape(input);
  Normalization problem = with_branch(call, input, options.branch);
  call.check_finite("eps", options.epsilon);
  if (options.epsilon < 0) call.fail("`eps` is negative");
  problem.kind = options.kind;
  problem.epsilon = options.epsilon;
  problem.weight = ops::optional_row_operand(call, "weight", options.weight, shape);
  problem.bias = ops::optional_row_operand(call, "bias", options.bias, shape);
  problem.scale = ops::optional_row_operand(call, "scale", options.scale, shape);
  problem.shift = ops::optional_row_operand(call, "shift", options.shift, shape);
  problem.out = ops::as_token_output(call, out, input, shape);
  const std::optional<Branch>& branch = options.branch;
  if (branch) keep_apart_from_terms(call("sum", branch->sum), options);
  ops::check_outputs(call, out, [&](const Argument& output) {
    keep_apart_from_terms(output, options);
    if (!branch) return;
    output.apart_from("branch", branch->values).apart_from("gate", branch->gate);
    output.apart_from("sum", branch->sum);
  });
  if (problem.out.rows > 0) ops::run(problem, call.device(), context);
}

void activate(const Context& context, const TensorView& input_view,
              const ActivationOptions& options, const TokenResult& out) {
  Call call("activate");
  const Activating problem = ops::as_activation(call, call("input", input_view), options, out);
  if (problem.out.rows > 0) ops::run(problem, call.device(), context);
}

}  // namespace narrowbit
