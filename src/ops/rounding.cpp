#include "ops/rounding.hpp"

#include <initializer_list>

#include "cpu/backend.hpp"
#include "ops/checks.hpp"

namespace narrowbit {
namespace {

using ops::Argument;
using ops::Call;

Argument floats(Call& call, const char* name, const TensorView& view) {
  return call(name, view).dtype(DType::Float32).contiguous();
}

Argument checked_weight(Call& call, const TensorView& view) {
  const Argument weight = floats(call, "weight", view).rank(2);
  if (call.device().kind != DeviceKind::Cpu) call.fail("`weight` needs to be on the CPU");
  return weight;
}

void keep_apart(const Argument& output, std::initializer_list<Argument> others) {
  for (const Argument& other : others) output.apart_from(other);
}

}  // namespace

void search_int4_scales(const Context& /*context*/, const TensorView& weight_view,
                        const TensorView& importance_view, const TensorView& scales_view,
                        const TensorView& errors_view) {
  Call call("search_int4_scales");
  const Argument weight = checked_weight(call, weight_view);
  const std::int64_t inputs = weight->shape[0];
  const std::int64_t outputs = weight->shape[1];
  const Argument importance = floats(call, "importance", importance_view).shape({inputs});
  const Argument scales = floats(call, "scales", scales_view).rank(2);
  const std::int64_t groups = scales->shape[0];
  if (groups > inputs || (inputs > 0 && (groups == 0 || inputs % groups != 0))) {
    scales.fail_shape("a number of groups that divides the inputs of `weight`");
  }
  scales.shape({groups, outputs});
  const Argument errors = floats(call, "errors", errors_view).shaped_like(scales);
  keep_apart(scales, {weight, importance});
  keep_apart(errors, {weight, importance, scales});
  if (groups == 0 || outputs == 0) return;
  cpu::run(ScaleSearch{groups, inputs / groups, outputs, static_cast<const float*>(weight->data),
                       static_cast<const float*>(importance->data),
                       static_cast<float*>(scales->data), static_cast<float*>(errors->data)});
}

void round_int4_compensating(const Context& /*context*/, const TensorView& weight_view,
                             const TensorView& steps_view, const TensorView& feedback_view,
                             const TensorView& errors_view, const TensorView& codes_view) {
  Call call("round_int4_compensating");
  const Argument weight = checked_weight(call, weight_view);
  const std::int64_t inputs = weight->shape[0];
  const Argument steps = floats(call, "steps", steps_view).shaped_like(weight);
  const Argument feedback = floats(call, "feedback", feedback_view).shape({inputs, inputs});
  const Argument errors = floats(call, "errors", errors_view).shaped_like(weight);
  const Argument codes =
      call("codes", codes_view).dtype(DType::Int8).shaped_like(weight).contiguous();
  keep_apart(errors, {weight, steps, feedback});
  keep_apart(codes, {weight, steps, feedback, errors});
  if (weight->numel() == 0) return;
  cpu::run(CompensatedRounding{
      inputs, weight->shape[1], static_cast<const float*>(weight->data),
      static_cast<const float*>(steps->data), static_cast<const float*>(feedback->data),
      static_cast<float*>(errors->data), static_cast<std::int8_t*>(codes->data)});
}

}  // namespace narrowbit
