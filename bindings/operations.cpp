// The operations on rows and matrices. Arguments follow the schemas in narrowbit/ops.
#include <string>

#include "arguments.hpp"
#include "method.hpp"
#include "methods.hpp"
#include "narrowbit/narrowbit.hpp"
#include "ops/rounding.hpp"

namespace narrowbit::bindings {
namespace {

Rounding read_rounding(Arguments& arguments) {
  return arguments.flag() ? Rounding::Truncate : Rounding::NearestEven;
}

LinearLayer read_layer(Arguments& arguments) {
  LinearLayer layer;
  layer.weight = {arguments.tensor("weight"), arguments.tensor("weight_scales")};
  layer.bias = arguments.optional_tensor("bias");
  const std::int64_t activations = arguments.integer("activations");
  if (activations < 0 || activations > static_cast<int>(ActivationScheme::PerGroup)) {
    arguments.fail("`activations` is unknown: " + std::to_string(activations));
  }
  layer.activations = static_cast<ActivationScheme>(activations);
  layer.input_scale = arguments.optional_tensor("input_scale");
  return layer;
}

RoutedTokens read_routed_tokens(Arguments& arguments) {
  return {arguments.tensor("a"), arguments.optional_tensor("a_scales"),
          arguments.tensor("expert_ids")};
}

ExpertWeights read_experts(Arguments& arguments) {
  return {arguments.tensor("weight"), arguments.tensor("weight_scales"),
          arguments.optional_tensor("bias")};
}

FourBitFormat read_format(Arguments& arguments) {
  const std::int64_t format = arguments.integer("format");
  if (format < 0 || format > static_cast<int>(FourBitFormat::Nvfp4)) {
    arguments.fail("`format` is unknown: " + std::to_string(format));
  }
  return static_cast<FourBitFormat>(format);
}

std::optional<NestedScales> read_nested(Arguments& arguments) {
  const std::optional<TensorView> table = arguments.optional_tensor("nested_table");
  const std::optional<TensorView> scales = arguments.optional_tensor("nested_scales");
  const std::optional<TensorView> offset = arguments.optional_tensor("nested_offset");
  const std::int64_t block_size = arguments.integer("nested_block_size");
  if (table && scales && offset) return NestedScales{*table, *scales, *offset, block_size};
  if (!table && !scales && !offset) return std::nullopt;
  const std::string missing = !table ? "nested_table" : !scales ? "nested_scales" : "nested_offset";
  arguments.fail("`" + missing + "` is None, but needs to be a tensor when the scales are nested");
}

FourBitMatrix read_four_bit(Arguments& arguments) {
  const std::int64_t rows = arguments.integer("shape");
  const std::int64_t columns = arguments.integer("shape");
  FourBitMatrix matrix{.format = read_format(arguments),
                       .rows = rows,
                       .columns = columns,
                       .block_size = arguments.integer("block_size"),
                       .codes = arguments.tensor("codes"),
                       .scales = arguments.tensor("scales")};
  matrix.zero_points = arguments.optional_tensor("zero_points");
  matrix.nested = read_nested(arguments);
  matrix.global_scale = arguments.optional_tensor("global_scale");
  return matrix;
}

PyObject* call_quantize_rows(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const TensorView codes = arguments.tensor("codes");
  const TensorView scales = arguments.tensor("scales");
  const RowOptions options{arguments.optional_tensor("smoothing"),
                           arguments.optional_tensor("expert_ids"),
                           arguments.optional_tensor("expert_map"),
                           arguments.optional_tensor("row_limit"),
                           arguments.integer("row_limit_factor"),
                           arguments.optional_real("max_code"),
                           read_rounding(arguments)};
  return call(quantize_rows, arguments.context(), input, codes, scales, options);
}

PyObject* call_quantize_rows_with_scales(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const TensorView scales = arguments.tensor("scales");
  const TensorView codes = arguments.tensor("codes");
  const RowOptions options{.smoothing = arguments.optional_tensor("smoothing"),
                           .rounding = read_rounding(arguments)};
  return call(quantize_rows_with_scales, arguments.context(), input, scales, codes, options);
}

PyObject* call_quantize_topk(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const TensorView smoothing = arguments.tensor("smoothing");
  const TensorView ids = arguments.tensor("expert_ids");
  const TensorView codes = arguments.tensor("codes");
  const TensorView scales = arguments.tensor("scales");
  const SlotOrder order = arguments.flag() ? SlotOrder::SlotMajor : SlotOrder::TokenMajor;
  return call(quantize_topk, arguments.context(), input, smoothing, ids, codes, scales, order,
              read_rounding(arguments));
}

PyObject* call_quantize_rows_asymmetric(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const TensorView codes = arguments.tensor("codes");
  const TensorView scales = arguments.tensor("scales");
  const TensorView zero_points = arguments.tensor("zero_points");
  return call(quantize_rows_asymmetric, arguments.context(), input, codes, scales, zero_points);
}

PyObject* call_quantize_static(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const TensorView scale = arguments.tensor("scale");
  const std::optional<TensorView> zero_point = arguments.optional_tensor("zero_point");
  const TensorView codes = arguments.tensor("codes");
  return call(quantize_static, arguments.context(), input, scale, zero_point, codes);
}

PyObject* call_quantize_groups(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const TensorView codes = arguments.tensor("codes");
  const TensorView scales = arguments.tensor("scales");
  const GroupOptions options{arguments.real("min_amax"), arguments.flag()};
  return call(quantize_groups, arguments.context(), input, codes, scales, options);
}

template <auto Operation>
PyObject* call_weight_quantizer(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const TensorView codes = arguments.tensor("codes");
  const TensorView scales = arguments.tensor("scales");
  return call(Operation, arguments.context(), input, codes, scales);
}

PyObject* call_dequantize(Arguments& arguments) {
  const QuantizedMatrix matrix{arguments.tensor("codes"), arguments.tensor("scales"),
                               arguments.optional_tensor("zero_points")};
  const TensorView out = arguments.tensor("out");
  return call(dequantize, arguments.context(), matrix, out);
}

PyObject* call_scaled_matmul(Arguments& arguments) {
  const QuantizedMatrix a{arguments.tensor("a"), arguments.tensor("a_scales"),
                          arguments.optional_tensor("zero_points")};
  const QuantizedMatrix weight{arguments.tensor("weight"), arguments.tensor("weight_scales"),
                               std::nullopt, arguments.optional_tensor("weight_row_sums")};
  const std::optional<TensorView> bias = arguments.optional_tensor("bias");
  const std::optional<TensorView> residual = arguments.optional_tensor("residual");
  const std::optional<TensorView> gate = arguments.optional_tensor("gate");
  const TensorView out = arguments.tensor("out");
  if (gate && !residual) arguments.fail("`gate` needs a `residual`");
  const auto multiply = [&](const Context& context) {
    if (residual) {
      scaled_matmul(context, a, weight, bias, {*residual, gate}, out);
    } else {
      scaled_matmul(context, a, weight, bias, out);
    }
  };
  return call(multiply, arguments.context());
}

PyObject* call_linear(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const LinearLayer layer = read_layer(arguments);
  const TensorView out = arguments.tensor("out");
  return call(linear, arguments.context(linear_workspace_bytes(input, layer)), input, layer, out);
}

PyObject* call_linear_kernel(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const LinearLayer layer = read_layer(arguments);
  return PyUnicode_FromString(linear_kernel(input, layer, arguments.tensor("out")).c_str());
}

PyObject* call_grouped_matmul(Arguments& arguments) {
  const RoutedTokens a = read_routed_tokens(arguments);
  const ExpertWeights weight = read_experts(arguments);
  const TensorView out = arguments.tensor("out");
  const Context context = arguments.context(grouped_matmul_workspace_bytes(a, weight, out));
  return call(grouped_matmul, context, a, weight, out);
}

PyObject* call_grouped_matmul_kernel(Arguments& arguments) {
  const RoutedTokens a = read_routed_tokens(arguments);
  const ExpertWeights weight = read_experts(arguments);
  return PyUnicode_FromString(grouped_matmul_kernel(a, weight, arguments.tensor("out")).c_str());
}

PyObject* call_quantize_4bit(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const FourBitMatrix out = read_four_bit(arguments);
  return call(quantize_4bit, arguments.context(quantize_4bit_workspace_bytes(out)), input, out);
}

PyObject* call_search_int4_scales(Arguments& arguments) {
  const TensorView weight = arguments.tensor("weight");
  const TensorView importance = arguments.tensor("importance");
  const TensorView scales = arguments.tensor("scales");
  const TensorView errors = arguments.tensor("errors");
  return call(search_int4_scales, arguments.context(), weight, importance, scales, errors);
}

PyObject* call_round_int4_compensating(Arguments& arguments) {
  const TensorView weight = arguments.tensor("weight");
  const TensorView steps = arguments.tensor("steps");
  const TensorView feedback = arguments.tensor("feedback");
  const TensorView errors = arguments.tensor("errors");
  const TensorView codes = arguments.tensor("codes");
  return call(round_int4_compensating, arguments.context(), weight, steps, feedback, errors, codes);
}

PyObject* call_dequantize_4bit(Arguments& arguments) {
  const FourBitMatrix matrix = read_four_bit(arguments);
  const TensorView out = arguments.tensor("out");
  return call(dequantize_4bit, arguments.context(), matrix, out);
}

PyObject* call_write_4bit_table(Arguments& arguments) {
  const FourBitFormat format = read_format(arguments);
  const TensorView out = arguments.tensor("out");
  return call(write_4bit_table, arguments.context(), format, out);
}

PyObject* call_linear_4bit(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const std::optional<TensorView> bias = arguments.optional_tensor("bias");
  const FourBitMatrix weight = read_four_bit(arguments);
  const TensorView out = arguments.tensor("out");
  return call(linear_4bit, arguments.context(), input, weight, bias, out);
}

PyObject* call_linear_4bit_kernel(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const FourBitMatrix weight = read_four_bit(arguments);
  const TensorView out = arguments.tensor("out");
  return Py_BuildValue("sO", linear_4bit_kernel(input, weight, out).c_str(),
                       dequantizing_is_faster(input, weight, out) ? Py_True : Py_False);
}

PyObject* call_dequantizing_is_faster(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const FourBitMatrix weight = read_four_bit(arguments);
  return PyBool_FromLong(dequantizing_is_faster(input, weight, arguments.tensor("out")) ? 1 : 0);
}

PyObject* call_column_amax(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const TensorView amax = arguments.tensor("amax");
  return call(accumulate_column_amax, arguments.context(), input, amax);
}

PyObject* call_squared_error(Arguments& arguments) {
  const TensorView candidate = arguments.tensor("candidate");
  const TensorView reference = arguments.tensor("reference");
  const TensorView sums = arguments.tensor("sums");
  return call(accumulate_squared_error, arguments.context(), candidate, reference, sums);
}

PyObject* call_compare_logits(Arguments& arguments) {
  const TensorView reference = arguments.tensor("reference");
  const TensorView candidate = arguments.tensor("candidate");
  const TensorView targets = arguments.tensor("targets");
  const TensorView figures = arguments.tensor("figures");
  const TensorView choices = arguments.tensor("choices");
  return call(compare_logits, arguments.context(), reference, candidate, targets, figures, choices);
}

PyObject* call_row_sums(Arguments& arguments) {
  const TensorView codes = arguments.tensor("codes");
  const TensorView sums = arguments.tensor("sums");
  return call(row_sums, arguments.context(), codes, sums);
}

}  // namespace

PyMethodDef* operation_methods() {
  static PyMethodDef methods[] = {
      method<"quantize_rows", call_quantize_rows>(),
      method<"quantize_rows_with_scales", call_quantize_rows_with_scales>(),
      method<"quantize_topk", call_quantize_topk>(),
      method<"quantize_rows_asymmetric", call_quantize_rows_asymmetric>(),
      method<"quantize_static", call_quantize_static>(),
      method<"quantize_groups", call_quantize_groups>(),
      method<"quantize_blocks", call_weight_quantizer<quantize_blocks>>(),
      method<"quantize_tensor", call_weight_quantizer<quantize_tensor>>(),
      method<"dequantize", call_dequantize>(),
      method<"scaled_matmul", call_scaled_matmul>(),
      method<"linear", call_linear>(),
      method<"linear_kernel", call_linear_kernel>(),
      method<"grouped_matmul", call_grouped_matmul>(),
      method<"grouped_matmul_kernel", call_grouped_matmul_kernel>(),
      method<"quantize_4bit", call_quantize_4bit>(),
      method<"search_int4_scales", call_search_int4_scales>(),
      method<"round_int4_compensating", call_round_int4_compensating>(),
      method<"dequantize_4bit", call_dequantize_4bit>(),
      method<"write_4bit_table", call_write_4bit_table>(),
      method<"linear_4bit", call_linear_4bit>(),
      method<"linear_4bit_kernel", call_linear_4bit_kernel>(),
      method<"dequantizing_is_faster", call_dequantizing_is_faster>(),
      method<"column_amax", call_column_amax>(),
      method<"squared_error", call_squared_error>(),
      method<"compare_logits", call_compare_logits>(),
      method<"row_sums", call_row_sums>(),
      {}};
  return methods;
}

}  // namespace narrowbit::bindings
