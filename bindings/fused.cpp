// The fused passes and decoding. Arguments follow the schemas in narrowbit/ops.
#include <string>

#include "arguments.hpp"
#include "method.hpp"
#include "methods.hpp"
#include "narrowbit/narrowbit.hpp"

namespace narrowbit::bindings {
namespace {

// Each of these enums has two values.
template <class Enum>
Enum either(Arguments& arguments) {
  return static_cast<Enum>(arguments.flag());
}

TokenResult read_result(Arguments& arguments) {
  return {arguments.tensor("out"), arguments.optional_tensor("scales")};
}

std::optional<Branch> read_branch(Arguments& arguments) {
  const auto values = arguments.optional_tensor("branch");
  const auto gate = arguments.optional_tensor("gate");
  const auto sum = arguments.optional_tensor("sum");
  if (values && sum) return Branch{*values, gate, *sum};
  if (values || gate || sum) arguments.fail("`gate` needs a `branch`");
  return std::nullopt;
}

PyObject* call_add_gated(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const Branch branch{arguments.tensor("branch"), arguments.optional_tensor("gate"),
                      arguments.tensor("sum")};
  return call(add_gated, arguments.context(), input, branch);
}

PyObject* call_normalize(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const NormOptions options{either<Norm>(arguments),
                            arguments.real("eps"),
                            arguments.optional_tensor("weight"),
                            arguments.optional_tensor("bias"),
                            arguments.optional_tensor("scale"),
                            arguments.optional_tensor("shift"),
                            read_branch(arguments)};
  const TokenResult out = read_result(arguments);
  return call(normalize, arguments.context(), input, options, out);
}

PyObject* call_activate(Arguments& arguments) {
  const TensorView input = arguments.tensor("input");
  const ActivationOptions options{either<Activation>(arguments), arguments.optional_tensor("times"),
                                  arguments.optional_tensor("prefix")};
  const TokenResult out = read_result(arguments);
  return call(activate, arguments.context(), input, options, out);
}

PyObject* call_gated_matmul(Arguments& arguments) {
  const QuantizedMatrix a{arguments.tensor("a"), arguments.tensor("a_scales")};
  const QuantizedMatrix weight{arguments.tensor("weight"), arguments.tensor("weight_scales")};
  const std::optional<TensorView> bias = arguments.optional_tensor("bias");
  const auto kind = either<Activation>(arguments);
  const TensorView scratch = arguments.tensor("scratch");
  const TokenResult out = read_result(arguments);
  return call(gated_matmul, arguments.context(), a, weight, bias, kind, scratch, out);
}

PyObject* call_rotate_heads(Arguments& arguments) {
  HeadCopy query{arguments.tensor("query"), {}};
  HeadCopy key{arguments.tensor("key"), {}};
  const auto value_input = arguments.optional_tensor("value");
  const RotationOptions options{
      arguments.optional_tensor("cos"),   arguments.optional_tensor("sin"),
      either<Pairing>(arguments),         arguments.optional_tensor("norms"),
      arguments.optional_tensor("norms"), arguments.real("eps"),
      arguments.optional_tensor("start")};
  query.out.values = arguments.tensor("query_out");
  key.out.values = arguments.tensor("key_out");
  const auto value_out = arguments.optional_tensor("value_out");
  key.out.scales = arguments.optional_tensor("cache_scales");
  const auto value_scales = arguments.optional_tensor("cache_scales");
  std::optional<HeadCopy> value;
  if (value_input && value_out) {
    value = HeadCopy{*value_input, {*value_out, value_scales}};
  } else if (value_input || value_out) {
    arguments.fail("`value` and its output need each other");
  }
  return call(rotate_heads, arguments.context(), query, key, value, options);
}

PyObject* call_decode_attention(Arguments& arguments) {
  const TensorView query = arguments.tensor("query");
  const CachedHeads keys{arguments.tensor("keys"), arguments.optional_tensor("cache_scales")};
  const CachedHeads values{arguments.tensor("values"), arguments.optional_tensor("cache_scales")};
  const TensorView length = arguments.tensor("length");
  const DecodeOptions options{arguments.optional_real("scale"), arguments.optional_mask("mask"),
                              arguments.integer("window")};
  const TokenResult out = read_result(arguments);
  const Context context = arguments.context(decode_attention_workspace_bytes(query));
  return call(decode_attention, context, query, keys, values, length, options, out);
}

}  // namespace

PyMethodDef* fused_methods() {
  static PyMethodDef methods[] = {method<"add_gated", call_add_gated>(),
                                  method<"normalize", call_normalize>(),
                                  method<"activate", call_activate>(),
                                  method<"gated_matmul", call_gated_matmul>(),
                                  method<"rotate_heads", call_rotate_heads>(),
                                  method<"decode_attention", call_decode_attention>(),
                                  {}};
  return methods;
}

}  // namespace narrowbit::bindings
