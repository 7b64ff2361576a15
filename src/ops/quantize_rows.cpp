// The quantizers whose scales belong to rows or to runs of columns.
#include <array>
#include <string>

#include "narrowbit/quantize.hpp"
#include "ops/checks.hpp"
#include "ops/operands.hpp"
#include "ops/row_problems.hpp"

namespace narrowbit {
namespace {

using ops::Argument;
using ops::Call;

// The strides of `argument` broadcast against `input`, which is [m, n] or [m, k, n].
template <class T>
Rows<T> broadcast_rows(const Argument& argument, const Argument& input) {
  std::array<std::int64_t, 3> strides{};
  const int missing = input->rank - argument->rank;
  for (int axis = 0; axis < argument->rank; ++axis) {
    if (argument->shape[axis] == 1) continue;
    const int input_axis = axis + missing;
    if (input_axis < 0 || argument->shape[axis] != input->shape[input_axis]) {
      argument.fail_shape("to broadcast to " + ops::shape_text(input.view()));
    }
    strides[input_axis == input->rank - 1 ? 2 : input_axis] = argument->strides[axis];
  }
  if (input->shape[input->rank - 1] == 1) strides[2] = 1;
  return {static_cast<T*>(argument->data), strides[0], strides[1], strides[2]};
}

RowQuantization describe_rows(const Argument& input, const Argument& codes) {
  input.dtype(ops::kFloats).rank(2, 3);
  codes.dtype(ops::kCodes).shaped_like(input).writable().apart_from(input);
  RowQuantization problem;
  problem.outer_count = input->shape[0];
  problem.inner_count = input->rank == 3 ? input->shape[1] : 1;
  problem.columns = input->shape[input->rank - 1];
  problem.input_dtype = input->dtype;
  problem.code_dtype = codes->dtype;
  problem.input = broadcast_rows<const void>(input, input);
  problem.codes = broadcast_rows<std::uint8_t>(codes, input);
  problem.formula = ops::formula_for(codes->dtype);
  return problem;
}

// Lays the scales out in the memory order of the rows of codes.
void add_scales(RowQuantization& problem, const Argument& scales, const Argument& input,
                const Argument& codes) {
  scales.dtype(DType::Float32).elements(problem.rows()).contiguous();
  scales.apart_from(input).apart_from(codes);
  const std::int64_t outer_stride = problem.codes.outer_stride;
  const std::int64_t inner_stride = problem.codes.inner_stride;
  problem.scales = {static_cast<float*>(scales->data), problem.inner_count, 1};
  if (problem.outer_count == 1 || problem.columns == 0) return;
  if (outer_stride > (problem.inner_count - 1) * inner_stride) return;
  problem.scales.outer_stride = 1;
  problem.scales.inner_stride = problem.outer_count;
  problem.interleaved = inner_stride <= (problem.outer_count - 1) * outer_stride;
}

void add_experts(RowQuantization& problem, const Argument& table, const Argument& ids) {
  table.dtype(DType::Float32).rank(1, 2);
  if (table->shape[table->rank - 1] != problem.columns) {
    table.fail_shape("[experts, " + std::to_string(problem.columns) + "]");
  }
  ids.dtype(ops::kIndices).elements(problem.rows());
  problem.smoothing = {static_cast<const float*>(table->data), 0, 0,
                       table->strides[table->rank - 1]};
  ExpertChoice& experts = problem.experts;
  experts.count = table->rank == 2 ? table->shape[0] : 1;
  experts.smoothing_stride = table->rank == 2 ? table->strides[0] : 0;
  experts.ids_are_int64 = ids->dtype == DType::Int64;
  if (ids->rank == 2 && ids->shape[0] == problem.outer_count) {
    experts.ids = {ids->data, ids->strides[0], ids->strides[1]};
  } else {
    experts.ids = {ids.contiguous()->data, problem.inner_count, 1};
  }
}

void add_options(RowQuantization& problem, Call& call, const Argument& input,
                 const RowOptions& options) {
  if (options.expert_ids) {
    if (!options.smoothing) call.fail("`expert_ids` was given, so `smoothing` is needed too");
    add_experts(problem, call("smoothing", *options.smoothing),
                call("expert_ids", *options.expert_ids));
  } else if (options.smoothing) {
    problem.smoothing = broadcast_rows<const float>(
        call("smoothing", *options.smoothing).dtype(DType::Float32), input);
  }
  if (options.expert_map) {
    if (!options.expert_ids) call.fail("`expert_map` was given, so `expert_ids` is needed too");
    const Argument map = call("expert_map", *options.expert_map).dtype(DType::Int32).contiguous();
    problem.experts.map = static_cast<const std::int32_t*>(map->data);
    problem.experts.map_size = map->numel();
    if (map->numel() == 0) problem.experts.count = 0;  // its pointer may be null
  }
  if (options.row_limit) {
    const Argument limit = call("row_limit", *options.row_limit).dtype(DType::Int32).elements(1);
    if (options.row_limit_factor < 1 || options.row_limit_factor > INT32_MAX) {
      call.fail("`row_limit_factor` is " + std::to_string(options.row_limit_factor) +
                ", but needs to be a positive int32");
    }
    problem.row_limit = static_cast<const std::int32_t*>(limit->data);
    problem.row_limit_factor = options.row_limit_factor;
  }
  if (options.max_code) {
    if (!is_finite(*options.max_code) || *options.max_code <= 0) {
      call.fail("`max_code` is " + std::to_string(*options.max_code) +
                ", but needs to be positive and finite");
    }
    problem.formula.max_code = *options.max_code;
  }
  problem.truncates = options.rounding == Rounding::Truncate;
}

void keep_apart(const Argument& output, const RowOptions& options) {
  output.apart_from("smoothing", options.smoothing).apart_from("expert_ids", options.expert_ids);
  output.apart_from("expert_map", options.expert_map).apart_from("row_limit", options.row_limit);
}

void run_unless_empty(const RowQuantization& problem, const Call& call, const Context& context) {
  if (problem.rows() > 0) ops::run(problem, call.device(), context);
}

}  // namespace

void quantize_rows(const Context& context, const TensorView& input_view,
                   const TensorView& codes_view, const TensorView& scales_view,
                   const RowOptions& options) {
  Call call("quantize_rows");
  const Argument input = call("input", input_view);
  const Argument codes = call("codes", codes_view);
  RowQuantization problem = describe_rows(input, codes);
  const Argument scales = call("scales", scales_view);
  add_scales(problem, scales, input, codes);
  add_options(problem, call, input, options);
  for (const Argument& output : {codes, scales}) keep_apart(output, options);
  run_unless_empty(problem, call, context);
}

void quantize_rows_with_scales(const Context& context, const TensorView& input_view,
                               const TensorView& scales_view, const TensorView& codes_view,
                               const RowOptions& options) {
  Call call("quantize_rows_with_scales");
  const Argument input = call("input", input_view);
  const Argument codes = call("codes", codes_view);
  RowQuantization problem = describe_rows(input, codes);
  const Argument scales = call("scales", scales_view).dtype(DType::Float32);
  if (scales->rank > 0 && scales->shape[scales->rank - 1] != 1) {
    scales.fail_shape("a last size of 1");
  }
  problem.source = ScaleSource::GivenDivisor;
  problem.given_scales = broadcast_rows<const float>(scales, input);
  add_options(problem, call, input, options);
  keep_apart(codes.apart_from(scales), options);
  run_unless_empty(problem, call, context);
}

void quantize_topk(const Context& context, const TensorView& input_view,
                   const TensorView& smoothing, const TensorView& expert_ids,
                   const TensorView& codes_view, const TensorView& scales_view, SlotOrder order,
                   Rounding rounding) {
  Call call("quantize_topk");
  const Argument input = call("input", input_view).dtype(ops::kFloats).rank(2, 3);
  if (input->rank == 3 && input->shape[1] != 1) input.fail_shape("[m, n] or [m, 1, n]");
  const ops::SizedMatrix tokens = ops::as_matrix(input);
  const Argument ids = call("expert_ids", expert_ids).rank(2);
  const std::int64_t topk = ids->shape[1];
  ids.shape({tokens.rows, topk});
  const Argument codes = call("codes", codes_view).dtype(ops::kCodes);
  codes.elements(ids->numel() * tokens.columns).contiguous().apart_from(input);
  const Argument scales = call("scales", scales_view).dtype(DType::Float32);
  scales.elements(ids->numel()).contiguous().apart_from(input).apart_from(codes);

  const bool slot_major = order == SlotOrder::SlotMajor;
  const std::int64_t token_step = slot_major ? 1 : topk;
  const std::int64_t slot_step = slot_major ? tokens.rows : 1;
  RowQuantization problem =
      ops::per_row_problem(tokens, {codes->data, codes->dtype, token_step * tokens.columns},
                           {scales->data, DType::Float32, token_step});
  problem.inner_count = topk;
  problem.codes.inner_stride = slot_step * tokens.columns;
  problem.scales.inner_stride = slot_step;
  problem.truncates = rounding == Rounding::Truncate;
  const Argument table = call("smoothing", smoothing);
  add_experts(problem, table, ids);
  for (const Argument& output : {codes, scales}) output.apart_from(table).apart_from(ids);
  run_unless_empty(problem, call, context);
}

void quantize_rows_asymmetric(const Context& context, const TensorView& input_view,
                              const TensorView& codes_view, const TensorView& scales_view,
                              const TensorView& zero_points) {
  Call call("quantize_rows_asymmetric");
  const Argument input = call("input", input_view);
  const Argument codes = call("codes", codes_view).dtype(DType::Int8);
  const Argument scales = call("scales", scales_view);
  RowQuantization problem = describe_rows(input, codes);
  add_scales(problem, scales, input, codes);
  const Argument zeros = call("zero_points", zero_points).dtype(DType::Int32);
  zeros.elements(problem.rows()).contiguous();
  zeros.apart_from(input).apart_from(codes).apart_from(scales);
  problem.source = ScaleSource::Asymmetric;
  problem.zero_points = static_cast<std::int32_t*>(zeros->data);
  run_unless_empty(problem, call, context);
}

void quantize_static(const Context& context, const TensorView& input_view, const TensorView& scale,
                     const std::optional<TensorView>& zero_point, const TensorView& codes_view) {
  Call call("quantize_static");
  const Argument input = call("input", input_view);
  const Argument codes = call("codes", codes_view);
  RowQuantization problem = describe_rows(input, codes);
  call("scale", scale).dtype(DType::Float32).elements(1);
  const std::int32_t* zero =
      zero_point ? ops::as_zero_points(call("zero_point", *zero_point), codes, 1).data : nullptr;
  ops::use_static_scale(problem, scale.data, zero);
  run_unless_empty(problem, call, context);
}

void quantize_groups(const Context& context, const TensorView& input_view,
                     const TensorView& codes_view, const TensorView& scales_view,
                     const GroupOptions& options) {
  Call call("quantize_groups");
  if (!is_finite(options.min_amax) || options.min_amax < 0) {
    call.fail("`min_amax` is " + std::to_string(options.min_amax) +
              ", but needs to be finite and not negative");
  }
  const Argument input = call("input", input_view).rank(2);
  const Argument codes = call("codes", codes_view);
  const RowQuantization rows = describe_rows(input, codes);
  const Argument scales = call("scales", scales_view).dtype(DType::Float32);
  scales.shape({rows.outer_count, ceil_div(rows.columns, kBlockSize)});
  scales.writable().apart_from(input).apart_from(codes);
  if (input->numel() == 0) return;
  ops::run_groups(ops::as_matrix(input), ops::as_matrix(codes).matrix,
                  ops::as_matrix(scales).matrix, options, call.device(), context);
}

}  // namespace narrowbit
