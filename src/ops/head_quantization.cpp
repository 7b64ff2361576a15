#include "narrowbit/head_quantization.hpp"

#include <string>
#include <utility>

#include "ops/checks.hpp"
#include "ops/heads.hpp"
#include "ops/operands.hpp"

namespace narrowbit {
namespace {

using ops::Argument;
using ops::Call;

constexpr DType kHalves[] = {DType::Float16, DType::BFloat16};
constexpr std::size_t kWorkspaceAlignment = 16;

std::size_t channel_workspace_bytes(const Argument& input) {
  const HeadShape shape = ops::head_shape(input);
  if (input->device.kind == DeviceKind::Cpu || input->numel() == 0) return 0;
  return cuda::channel_workspace_bytes(shape) + kWorkspaceAlignment;
}

void* channel_workspace(const Call& call, const Context& context, const Argument& input) {
  const std::size_t needed = channel_workspace_bytes(input);
  ops::check_workspace(call, context, needed);
  return needed == 0 ? nullptr : ops::aligned_workspace(context, kWorkspaceAlignment);
}

Argument channel_values(const Argument& values, const HeadShape& shape, DType dtype) {
  return values.dtype(dtype).shape({shape.batch, shape.heads, shape.channels});
}

std::int64_t count_groups(const Call& call, std::int64_t tokens, const TokenGroupOptions& options) {
  const std::int64_t group = options.group_size;
  if (group != 16 && group != 32 && group != 64 && group != 128) {
    call.fail("`group_size` is " + std::to_string(group) + ", but needs to be 16, 32, 64 or 128");
  }
  const std::int64_t pad_to = options.pad_to.value_or(group);
  if (pad_to <= 0 || pad_to % group != 0) {
    call.fail("`pad_to` is " + std::to_string(pad_to) +
              ", but needs to be a positive multiple of " + std::to_string(group));
  }
  return ceil_div(tokens, pad_to) * (pad_to / group);
}

}  // namespace

void quantize_token_groups(const Context& context, const TensorView& input_view,
                           const TensorView& codes_view, const TensorView& scales_view,
                           const TokenGroupOptions& options) {
  Call call("quantize_token_groups");
  const Argument input = call("input", input_view).dtype(kHalves);
  const HeadShape shape = ops::head_shape(input);
  const std::int64_t groups = count_groups(call, shape.tokens, options);
  call.check_finite("factor", options.factor);
  const Argument codes = call("codes", codes_view).dtype(DType::Int8).shaped_like(input);
  codes.writable().apart_from(input);
  const Argument scales = call("scales", scales_view).dtype(DType::Float32);
  scales.shape({shape.batch, shape.heads, groups}).contiguous().apart_from(input).apart_from(codes);

  HeadTensor mean_heads;
  if (options.mean) {
    if (options.factor != 1) call.fail("`mean` was given, so `factor` needs to be 1");
    const Argument mean = channel_values(call("mean", *options.mean), shape, input->dtype);
    codes.apart_from(mean);
    scales.apart_from(mean);
    mean_heads = ops::as_heads(mean.view());
    mean_heads.batch_stride =
        std::exchange(mean_heads.head_stride, std::exchange(mean_heads.token_stride, 0));
  }
  if (input->numel() == 0) return;
  ops::run(TokenGroupQuantization{shape, ops::as_heads(input_view), mean_heads, options.factor,
                                  static_cast<int>(options.group_size), groups,
                                  ops::as_heads(codes_view), static_cast<float*>(scales->data)},
           call.device(), context);
}

void subtract_mean(const Context& context, const TensorView& input_view,
                   const TensorView& smoothed_view, const TensorView& mean_view) {
  Call call("subtract_mean");
  const Argument input = call("input", input_view).dtype(kHalves);
  const HeadShape shape = ops::head_shape(input);
  const Argument smoothed = call("smoothed", smoothed_view).dtype(DType::Float16);
  smoothed.shaped_like(input).writable().apart_from(input);
  const Argument mean = channel_values(call("mean", mean_view), shape, input->dtype);
  mean.contiguous().apart_from(input).apart_from(smoothed);
  if (input->numel() == 0) return;
  ops::run(MeanSubtraction{shape, ops::as_heads(input_view), ops::as_heads(smoothed_view),
                           mean->data, channel_workspace(call, context, input)},
           call.device(), context);
}

void quantize_channels(const Context& context, const TensorView& input_view,
                       const TensorView& codes_view, const TensorView& scales_view,
                       const ChannelOptions& options) {
  Call call("quantize_channels");
  const Argument input = call("input", input_view).dtype(kHalves);
  const HeadShape shape = ops::head_shape(input);
  if (!(options.max_code > 0 && options.max_code <= Fp8::kMax)) {
    call.fail("`max_code` is " + std::to_string(options.max_code) +
              ", but needs to be positive and at most 448");
  }
  const Argument codes = call("codes", codes_view).dtype(DType::Float8E4M3);
  codes.shape({shape.batch, shape.heads, shape.channels, round_up(shape.tokens, kTokenPadding)});
  if (codes->numel() != 0 && codes->strides[3] != 1) {
    codes.fail("a last stride of " + std::to_string(codes->strides[3]), "1");
  }
  codes.writable().apart_from(input);
  const Argument scales = channel_values(call("scales", scales_view), shape, DType::Float32);
  scales.contiguous().apart_from(input).apart_from(codes);
  if (options.means) {
    const Argument means = channel_values(call("means", *options.means), shape, DType::Float32);
    means.contiguous().apart_from(input).apart_from(codes).apart_from(scales);
  }
  if (input->numel() == 0) return;
  HeadTensor code_heads = ops::as_heads(codes_view);
  std::swap(code_heads.token_stride, code_heads.channel_stride);
  ops::run(ChannelQuantization{shape, ops::as_heads(input_view), options.max_code, code_heads,
                               static_cast<float*>(scales->data),
                               options.means ? static_cast<float*>(options.means->data) : nullptr,
                               channel_workspace(call, context, input)},
           call.device(), context);
}

std::size_t subtract_mean_workspace_bytes(const TensorView& input) {
  return channel_workspace_bytes(Call("subtract_mean")("input", input));
}

std::size_t quantize_channels_workspace_bytes(const TensorView& input) {
  return channel_workspace_bytes(Call("quantize_channels")("input", input));
}

}  // namespace narrowbit
