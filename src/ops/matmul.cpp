#include "narrowbit/matmul.hpp"

#include <string>

#include "ops/checks.hpp"
#include "ops/operands.hpp"
#include "ops/row_problems.hpp"
#include "ops/tokens.hpp"

namespace narrowbit {
namespace {

using ops::Argument;
using ops::Call;

// Everything but the scales of `a`.
Matmul describe(Call& call, const Argument& a, const QuantizedMatrix& weight_matrix,
                const std::optional<TensorView>& bias_view, const TensorView& out_view) {
  const Argument weight = call("weight", weight_matrix.codes).dtype(ops::kMatmulCodes).rank(2);
  if (weight_matrix.zero_points) call.fail("`weight` has zero points, but needs to be symmetric");
  const ops::SizedMatrix weight_sized = ops::as_matrix(weight);
  const Argument out = call("out", out_view);
  Matmul problem = ops::as_matmul(call, a, weight_sized, bias_view, out);
  const Argument weight_scales = call("weight_scales", weight_matrix.scales);
  problem.weight_scales = ops::as_scale_grid(weight_scales, weight_sized);
  out.apart_from(weight).apart_from(weight_scales);
  return problem;
}

// Where `linear` keeps its quantized input.
struct Staging {
  static constexpr std::int64_t kAlignment = 128;  // a cache line, and enough for TMA

  ActivationScheme activations = ActivationScheme::Float;
  std::int64_t row_bytes = 0;
  std::int64_t code_bytes = 0;
  std::int64_t scale_count = 0;

  Staging(const ops::SizedMatrix& input, const LinearLayer& layer) {
    const TensorView& weight = layer.weight.codes;
    const bool lacks_fp8 = weight.dtype == DType::Float8E4M3 &&
                           weight.device.kind == DeviceKind::Cuda &&
                           !cuda::has_fp8_matmul(weight.device.index);
    if (layer.activations == ActivationScheme::Float || lacks_fp8) return;
    activations = layer.activations;
    row_bytes = round_up(input.columns, kAlignment);
    code_bytes = input.rows * row_bytes;
    scale_count = input.rows * (activations == ActivationScheme::PerGroup
                                    ? larger<std::int64_t>(ceil_div(input.columns, kBlockSize), 1)
                                    : 1);
  }

  [[nodiscard]] std::size_t bytes() const {
    return scale_count == 0 ? 0 : kAlignment + code_bytes + scale_count * sizeof(float);
  }
};

struct LinearPlan {
  ops::SizedMatrix input;
  Staging staging;
  Matmul matmul;  // its quantized operand has a layout, but no address yet
};

LinearPlan plan_linear(Call& call, const TensorView& input_view, const LinearLayer& layer,
                       const TensorView& out) {
  const Argument input = call("input", input_view).dtype(ops::kFloats);
  Matmul problem = describe(call, input, layer.weight, layer.bias, out);
  if (layer.input_scale.has_value() != (layer.activations == ActivationScheme::Static)) {
    call.fail("`input_scale` is needed for static activations, and for no others");
  }
  if (layer.input_scale) call("input_scale", *layer.input_scale).dtype(DType::Float32).elements(1);
  call("out", out).apart_from("input_scale", layer.input_scale);
  const ops::SizedMatrix sized{problem.m, problem.k, problem.a};
  const Staging staging(sized, layer);
  if (staging.activations != ActivationScheme::Float) {
    problem.a = {nullptr, problem.weight.dtype, staging.row_bytes};
    // Column-major, so that a tile's scales for one run of K are adjacent.
    problem.a_scales = {nullptr, 1, staging.scale_count > problem.m ? problem.m : 0};
  }
  ops::check_int8_limits(call, problem);
  return {sized, staging, problem};
}

void quantize_input(LinearPlan& plan, const LinearLayer& layer, Device device,
                    const Context& context) {
  auto* codes = static_cast<char*>(ops::aligned_workspace(context, Staging::kAlignment));
  const Matrix scales{codes + plan.staging.code_bytes, DType::Float32, 1, plan.input.rows};
  plan.matmul.a.data = codes;
  plan.matmul.a_scales.data = static_cast<const float*>(scales.data);
  if (plan.staging.activations == ActivationScheme::PerGroup && plan.input.columns > 0) {
    ops::run_groups(plan.input, plan.matmul.a, scales, {}, device, context);
    return;
  }
  RowQuantization problem = ops::per_row_problem(plan.input, plan.matmul.a, scales);
  if (layer.input_scale) ops::use_static_scale(problem, layer.input_scale->data, nullptr);
  ops::run(problem, device, context);
}

Matmul describe_scaled(Call& call, const QuantizedMatrix& a_matrix, const QuantizedMatrix& weight,
                       const std::optional<TensorView>& bias, const TensorView& out) {
  const Argument a = call("a", a_matrix.codes);
  Matmul problem = describe(call, a, weight, bias, out);
  a.dtype(problem.weight.dtype);
  const Argument a_scales = call("a_scales", a_matrix.scales);
  problem.a_scales = ops::as_scale_grid(a_scales, {problem.m, problem.k, problem.a});
  const Argument output = call("out", out).apart_from(a_scales);
  if (a_matrix.zero_points) {
    problem.zero_points =
        ops::as_zero_points(call("zero_points", *a_matrix.zero_points), a, problem.m);
    if (!weight.row_sums) call.fail("`zero_points` was given, so `weight_row_sums` is needed too");
    const Argument sums = call("weight_row_sums", *weight.row_sums).dtype(DType::Int32);
    problem.weight_row_sums = {static_cast<const std::int32_t*>(sums->data),
                               ops::vector_stride(sums, problem.n)};
    output.apart_from("zero_points", a_matrix.zero_points).apart_from(sums);
  }
  ops::check_int8_limits(call, problem);
  return problem;
}

}  // namespace

void scaled_matmul(const Context& context, const QuantizedMatrix& a, const QuantizedMatrix& weight,
                   const std::optional<TensorView>& bias, const TensorView& out) {
  Call call("scaled_matmul");
  const Matmul problem = describe_scaled(call, a, weight, bias, out);
  if (problem.m > 0 && problem.n > 0) ops::run(problem, call.device(), context);
}

void scaled_matmul(const Context& context, const QuantizedMatrix& a, const QuantizedMatrix& weight,
                   const std::optional<TensorView>& bias, const Residual& residual,
                   const TensorView& out_view) {
  Call call("scaled_matmul");
  const Matmul product = describe_scaled(call, a, weight, bias, out_view);
  const Argument out = call("out", out_view).contiguous();
  const Argument input = call("residual", residual.input).dtype(out->dtype).shaped_like(out);
  Normalization addition = ops::as_addition(call, input, out.apart_from(input), residual.gate);
  addition.sum = out.apart_from("gate", residual.gate)->data;
  if (product.m > 0) ops::run(AddedProduct{product, addition}, call.device(), context);
}

void gated_matmul(const Context& context, const QuantizedMatrix& a, const QuantizedMatrix& weight,
                  const std::optional<TensorView>& bias, Activation kind, const TensorView& scratch,
                  const TokenResult& out) {
  Call call("gated_matmul");
  const Matmul product = describe_scaled(call, a, weight, bias, scratch);
  const std::int64_t columns = product.n / 2;
  if (product.n == 0 || product.n % 16 != 0 || columns > kMaxTokenWidth) {
    call("weight", weight.codes)
        .fail_shape("a first size that is a multiple of 16, up to " +
                    std::to_string(2 * kMaxTokenWidth));
  }
  const Argument whole = call("scratch", scratch).contiguous();
  ops::check_outputs(call, out, [&](const Argument& output) {
    output.apart_from(whole).apart_from("bias", bias);
    output.apart_from("a", a.codes).apart_from("a_scales", a.scales);
    output.apart_from("weight", weight.codes).apart_from("weight_scales", weight.scales);
  });

  TensorView gates = scratch;
  gates.shape[gates.rank - 1] = columns;
  TensorView factors = gates;
  if (product.m > 0)
    factors.data = static_cast<char*>(gates.data) + columns * element_bytes(gates.dtype);
  const Activating activation =
      ops::as_activation(call, call("scratch", gates), {kind, factors}, out);
  if (product.m == 0) return;
  const TokenOutput& result = activation.out;
  const RowQuantization coding =
      result.scales == nullptr
          ? RowQuantization{}
          : ops::per_row_problem({product.m, columns, {scratch.data, scratch.dtype, columns}},
                                 {result.data, result.dtype, columns},
                                 {result.scales, DType::Float32, 1});
  ops::run(GatedProduct{product, activation, coding}, call.device(), context);
}

void linear(const Context& context, const TensorView& input, const LinearLayer& layer,
            const TensorView& out) {
  Call call("linear");
  LinearPlan plan = plan_linear(call, input, layer, out);
  if (plan.matmul.m == 0 || plan.matmul.n == 0) return;
  if (plan.staging.activations != ActivationScheme::Float) {
    ops::check_workspace(call, context, plan.staging.bytes());
    quantize_input(plan, layer, call.device(), context);
  }
  ops::run(plan.matmul, call.device(), context);
}

std::size_t linear_workspace_bytes(const TensorView& input, const LinearLayer& layer) {
  Call call("linear");
  return Staging(ops::as_matrix(call("input", input)), layer).bytes();
}

std::string linear_kernel(const TensorView& input, const LinearLayer& layer,
                          const TensorView& out) {
  Call call("linear");
  const Matmul problem = plan_linear(call, input, layer, out).matmul;
  return ops::kernel_name(problem, call.device());
}

}  // namespace narrowbit
