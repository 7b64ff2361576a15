#include "narrowbit/grouped_matmul.hpp"

#include <array>
#include <string>

#include "narrowbit/quantized_matrix.hpp"
#include "ops/checks.hpp"
#include "ops/operands.hpp"

namespace narrowbit {
namespace {

using ops::Argument;
using ops::Call;

ScaleGrid as_stacked_scales(const Argument& scales, const TensorView& codes) {
  const std::int64_t experts = codes.shape[0];
  const std::int64_t channels = codes.shape[1];
  const std::int64_t blocks = ceil_div(codes.shape[2], kBlockSize);
  const auto has_shape = [&](std::int64_t height, std::int64_t width) {
    return scales->rank == 3 && scales->shape[0] == experts && scales->shape[1] == height &&
           scales->shape[2] == width;
  };
  const bool by_channel = has_shape(channels, 1) || has_shape(channels, blocks);
  const bool by_block = channels % kBlockSize == 0 && has_shape(channels / kBlockSize, blocks);
  if (!by_channel && !by_block) {
    scales.fail_shape(ops::shape_text(std::array{experts, channels, std::int64_t{1}}) +
                      " (per channel), " + ops::shape_text(std::array{experts, channels, blocks}) +
                      " (per 128 columns) or a scale for each whole 128x128 block");
  }
  const ops::SizedMatrix grid = ops::as_matrix(scales.dtype(DType::Float32));
  if (scales->numel() == 0) return {};
  return {static_cast<const float*>(scales->data), grid.matrix.row_stride,
          grid.columns > 1 ? grid.matrix.column_stride : 0, by_channel ? 0 : kBlockShift};
}

Matrix as_stacked_bias(const Argument& bias, std::int64_t experts, std::int64_t channels) {
  bias.dtype(ops::kFloats).shape({experts, channels});
  const std::int64_t stride = bias->strides[channels == 1 ? 0 : 1];
  if (experts > 1 && channels > 0 && bias->strides[0] != channels * stride) {
    bias.fail_shape("strides that let its two dimensions be viewed as one");
  }
  return {bias->data, bias->dtype, 0, stride};
}

void describe_routes(const Argument& ids, std::int64_t tokens, GroupedMatmul& problem) {
  ids.dtype(ops::kIndices).rank(1, 2).contiguous();
  if (ids->shape[0] != tokens) {
    ids.fail_shape("a first size of " + std::to_string(tokens) + ", as `a` has");
  }
  if (ids->numel() > kMaxRoutedRows) {
    ids.fail_shape("at most " + std::to_string(kMaxRoutedRows) + " elements");
  }
  problem.stack.m = ids->numel();
  problem.routes = ids->rank == 2 ? ids->shape[1] : 1;
  problem.ids = ids->data;
  problem.id_dtype = ids->dtype;
}

GroupedMatmul describe(Call& call, const RoutedTokens& tokens, const ExpertWeights& experts,
                       const TensorView& out_view) {
  const Argument a = call("a", tokens.values).rank(2);
  const Argument weight = call("weight", experts.codes).dtype(ops::kMatmulCodes).rank(3);
  const Argument ids = call("expert_ids", tokens.expert_ids);
  const Argument out = call("out", out_view).dtype(ops::kFloats);
  if (weight->shape[0] < 1 || weight->shape[0] > kMaxExperts) {
    weight.fail_shape("1 to " + std::to_string(kMaxExperts) + " experts");
  }
  if (a->shape[1] != weight->shape[2]) {
    a.fail_shape("a last size of " + std::to_string(weight->shape[2]) +
                 " to meet `weight` of shape " + ops::shape_text(weight.view()));
  }

  GroupedMatmul problem;
  Matmul& stack = problem.stack;
  describe_routes(ids, a->shape[0], problem);
  const ops::SizedMatrix a_sized = ops::as_matrix(a);
  const ops::SizedMatrix weight_sized = ops::as_matrix(weight);
  const ops::SizedMatrix out_sized = ops::as_matrix(out);
  problem.experts = weight->shape[0];
  stack.n = weight_sized.rows;
  stack.k = weight_sized.columns;
  stack.a = a_sized.matrix;
  stack.weight = weight_sized.matrix;
  stack.out = out_sized.matrix;
  if (out_sized.rows != stack.m || out_sized.columns != problem.channels()) {
    out.fail_shape(std::to_string(stack.m) + " rows of " + std::to_string(problem.channels()));
  }

  const Argument weight_scales = call("weight_scales", experts.scales);
  stack.weight_scales = as_stacked_scales(weight_scales, weight.view());
  out.writable().apart_from(a).apart_from(weight).apart_from(ids).apart_from(weight_scales);
  if (tokens.scales) {
    const Argument a_scales = call("a_scales", *tokens.scales);
    a.dtype(weight->dtype);
    out.apart_from(a_scales);
    stack.a_scales = ops::as_scale_grid(a_scales, a_sized);
  } else if (a->dtype == weight->dtype) {
    call.fail("`a` holds codes, so `a_scales` is needed too");
  } else {
    a.dtype(ops::kFloats);
  }
  if (experts.bias) {
    const Argument bias = call("bias", *experts.bias);
    out.apart_from(bias);
    stack.bias = as_stacked_bias(bias, problem.experts, problem.channels());
  }
  ops::check_int8_limits(call, stack);
  return problem;
}

bool is_empty(const GroupedMatmul& problem) { return problem.stack.m == 0 || problem.stack.n == 0; }

std::size_t workspace_bytes(const GroupedMatmul& problem, Device device) {
  if (is_empty(problem) || device.kind == DeviceKind::Cpu) return 0;
  const std::size_t bytes = cuda::workspace_bytes(problem, device.index);
  return bytes == 0 ? 0 : GroupedMatmul::kWorkspaceAlignment + bytes;
}

}  // namespace

void grouped_matmul(const Context& context, const RoutedTokens& a, const ExpertWeights& weight,
                    const TensorView& out) {
  Call call("grouped_matmul");
  GroupedMatmul problem = describe(call, a, weight, out);
  if (is_empty(problem)) return;
  if (const std::size_t bytes = workspace_bytes(problem, call.device()); bytes > 0) {
    ops::check_workspace(call, context, bytes);
    problem.workspace = ops::aligned_workspace(context, GroupedMatmul::kWorkspaceAlignment);
  }
  ops::run(problem, call.device(), context);
}

std::size_t grouped_matmul_workspace_bytes(const RoutedTokens& a, const ExpertWeights& weight,
                                           const TensorView& out) {
  Call call("grouped_matmul");
  const GroupedMatmul problem = describe(call, a, weight, out);
  return workspace_bytes(problem, call.device());
}

std::string grouped_matmul_kernel(const RoutedTokens& a, const ExpertWeights& weight,
                                  const TensorView& out) {
  Call call("grouped_matmul");
  const GroupedMatmul problem = describe(call, a, weight, out);
  if (is_empty(problem)) return "none";
  const Device device = call.device();
  return device.kind == DeviceKind::Cpu ? cpu::kernel_name(problem)
                                        : cuda::kernel_name(problem, device.index);
}

}  // namespace narrowbit
