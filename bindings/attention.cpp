// Attention and the quantizers of its operands. Arguments follow the schemas in narrowbit/ops.
#include <algorithm>
#include <string>
#include <utility>

#include "arguments.hpp"
#include "method.hpp"
#include "methods.hpp"
#include "narrowbit/narrowbit.hpp"

namespace narrowbit::bindings {
namespace {

// Views are rearranged here, since each one costs a microsecond or two in Python.

TensorView with_heads_first(TensorView view, bool heads_are_third) {
  if (heads_are_third) {
    std::swap(view.shape[1], view.shape[2]);
    std::swap(view.strides[1], view.strides[2]);
  }
  return view;
}

TensorView as_batch_of_one(TensorView view) {
  view.rank = std::min(view.rank + 1, kMaxRank);
  std::shift_right(view.shape.begin(), view.shape.end(), 1);
  std::shift_right(view.strides.begin(), view.strides.end(), 1);
  view.shape[0] = 1;
  return view;
}

void read_softmax_options(Arguments& arguments, AttentionOptions& options) {
  options.scale = arguments.optional_real("scale");
  const std::int64_t causal = arguments.integer("causal");
  if (causal < 0 || causal > static_cast<int>(Causal::BottomRight)) {
    arguments.fail("`causal` is unknown: " + std::to_string(causal));
  }
  options.causal = static_cast<Causal>(causal);
  options.smooth_keys = arguments.flag();
}

PyObject* call_attention(Arguments& arguments) {
  const TensorView query = arguments.tensor("query");
  const TensorView key = arguments.tensor("key");
  const TensorView value = arguments.tensor("value");
  AttentionOptions options{.mask = arguments.optional_mask("mask")};
  read_softmax_options(arguments, options);
  const TensorView out = arguments.tensor("out");
  options.log_sum_exp = arguments.optional_tensor("log_sum_exp");
  const Context context = arguments.context(attention_workspace_bytes(query, key, value, options));
  return call(attention, context, query, key, value, options, out);
}

PyObject* call_packed_attention(Arguments& arguments) {
  const auto read = [&](const char* name) {
    return with_heads_first(as_batch_of_one(arguments.tensor(name)), true);
  };
  const TensorView query = read("query");
  const TensorView key = read("key");
  const TensorView value = read("value");
  AttentionOptions options{
      .packed = PackedSequences{arguments.tensor("query_starts"), arguments.tensor("key_starts")}};
  read_softmax_options(arguments, options);
  const TensorView out = read("out");
  if (const auto sums = arguments.optional_tensor("log_sum_exp")) {
    options.log_sum_exp = as_batch_of_one(*sums);
  }
  const Context context = arguments.context(attention_workspace_bytes(query, key, value, options));
  return call(attention, context, query, key, value, options, out);
}

PyObject* call_attention_kernel(Arguments& arguments) {
  const TensorView query = arguments.tensor("query");
  const TensorView key = arguments.tensor("key");
  const TensorView value = arguments.tensor("value");
  const AttentionOptions options{.mask = arguments.optional_mask("mask")};
  return PyUnicode_FromString(attention_kernel(query, key, value, options).c_str());
}

PyObject* call_quantize_token_groups(Arguments& arguments) {
  const bool heads_are_third = arguments.flag();
  const TensorView input = with_heads_first(arguments.tensor("input"), heads_are_third);
  const TensorView codes = with_heads_first(arguments.tensor("codes"), heads_are_third);
  const TensorView scales = arguments.tensor("scales");
  const TokenGroupOptions options{arguments.integer("group_size"),
                                  arguments.optional_tensor("mean"), arguments.real("factor"),
                                  arguments.integer("pad_to")};
  return call(quantize_token_groups, arguments.context(), input, codes, scales, options);
}

PyObject* call_subtract_mean(Arguments& arguments) {
  const bool heads_are_third = arguments.flag();
  const TensorView input = with_heads_first(arguments.tensor("input"), heads_are_third);
  const TensorView smoothed = with_heads_first(arguments.tensor("smoothed"), heads_are_third);
  const TensorView mean = arguments.tensor("mean");
  const Context context = arguments.context(subtract_mean_workspace_bytes(input));
  return call(subtract_mean, context, input, smoothed, mean);
}

PyObject* call_quantize_channels(Arguments& arguments) {
  const bool heads_are_third = arguments.flag();
  const TensorView input = with_heads_first(arguments.tensor("input"), heads_are_third);
  const TensorView codes = with_heads_first(arguments.tensor("codes"), heads_are_third);
  const TensorView scales = arguments.tensor("scales");
  const ChannelOptions options{arguments.real("max_code"), arguments.optional_tensor("means")};
  const Context context = arguments.context(quantize_channels_workspace_bytes(input));
  return call(quantize_channels, context, input, codes, scales, options);
}

}  // namespace

PyMethodDef* attention_methods() {
  static PyMethodDef methods[] = {method<"attention", call_attention>(),
                                  method<"packed_attention", call_packed_attention>(),
                                  method<"attention_kernel", call_attention_kernel>(),
                                  method<"quantize_token_groups", call_quantize_token_groups>(),
                                  method<"subtract_mean", call_subtract_mean>(),
                                  method<"quantize_channels", call_quantize_channels>(),
                                  {}};
  return methods;
}

}  // namespace narrowbit::bindings
