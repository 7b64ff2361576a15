#include "narrowbit/decoding.hpp"

#include <array>
#include <cmath>
#include <string>

#include "ops/heads.hpp"
#include "ops/operands.hpp"
#include "ops/tokens.hpp"

namespace narrowbit {

using ops::Argument;
using ops::Call;

namespace {

constexpr std::size_t kWorkspaceAlignment = 16;
constexpr std::int64_t kMaxHeads = 4096;
constexpr std::int64_t kMaxCapacity = std::int64_t{1} << 30;

HeadShape checked_heads(const Argument& argument) {
  const HeadShape shape = ops::head_shape(argument);
  if (shape.channels % 16 != 0) argument.fail_shape("a multiple of 16 channels");
  if (shape.heads < 1 || shape.heads > kMaxHeads) {
    argument.fail_shape("1 to " + std::to_string(kMaxHeads) + " heads");
  }
  ops::check_rows(argument);
  return shape;
}

// `like` gives every size but the length.
CacheTensor as_cache(Call& call, const char* name, const CachedHeads& cache, const HeadShape& like,
                     DType float_dtype) {
  const Argument values = call(name, cache.values);
  const std::int64_t length = checked_heads(values).tokens;
  values.shape({like.batch, like.heads, length, like.channels});
  values.dtype(cache.scales ? DType::Float8E4M3 : float_dtype);
  if (!cache.scales) return {ops::as_heads(cache.values), {}};
  call("cache_scales", *cache.scales).dtype(DType::Float32).shape({like.batch, like.heads, length});
  const HeadTensor steps = ops::as_heads(*cache.scales);
  return {ops::as_heads(cache.values),
          {steps.data, steps.dtype, steps.head_stride, steps.token_stride, steps.channel_stride}};
}

const std::int64_t* as_position(Call& call, const char* name, const TensorView& view) {
  return static_cast<const std::int64_t*>(call(name, view).dtype(DType::Int64).elements(1)->data);
}

struct PartNames {
  const char* input;
  const char* out;
};

constexpr PartNames kPartNames[] = {
    {"query", "query_out"}, {"key", "key_out"}, {"value", "value_out"}};

HeadRotation::Part as_part(Call& call, PartNames names, const HeadCopy& copy,
                           const HeadRotation& problem, DType dtype, const std::int64_t* start) {
  const Argument input = call(names.input, copy.input).dtype(dtype);
  const HeadShape shape = checked_heads(input);
  input.shape({problem.batch, shape.heads, problem.tokens, problem.channels});
  HeadRotation::Part part;
  part.heads = static_cast<int>(shape.heads);
  part.input = ops::as_heads(copy.input);
  part.out = as_cache(call, names.out, copy.out, shape, dtype);
  part.length = copy.out.values.shape[2];
  part.start = start;
  const Argument out = call(names.out, copy.out.values).writable();
  if (start == nullptr && part.length < shape.tokens) {
    out.fail_shape("at least " + std::to_string(shape.tokens) + " tokens");
  }
  const bool is_in_place = start == nullptr && out->data == input->data &&
                           out->dtype == input->dtype && out->strides == input->strides;
  if (!is_in_place) out.apart_from(input);
  if (copy.out.scales) {
    call("cache_scales", *copy.out.scales).writable().apart_from(input).apart_from(out);
  }
  return part;
}

using Copies = std::array<const HeadCopy*, 3>;  // in the order of kPartNames; null if absent

// `output` belongs to part `own`, and as_part has compared it with the rest of that.
void keep_apart(Call& call, const Argument& output, std::size_t own, const Copies& copies,
                const RotationOptions& options) {
  output.apart_from("cos", options.cos).apart_from("sin", options.sin);
  output.apart_from("norms", options.query_norm).apart_from("norms", options.key_norm);
  output.apart_from("start", options.start);
  for (std::size_t other = 0; other < copies.size(); ++other) {
    if (other == own || copies[other] == nullptr) continue;
    output.apart_from(call(kPartNames[other].input, copies[other]->input));
    output.apart_from(call(kPartNames[other].out, copies[other]->out.values));
    output.apart_from("cache_scales", copies[other]->out.scales);
  }
}

void keep_outputs_apart(Call& call, const Copies& copies, const RotationOptions& options) {
  for (std::size_t own = 0; own < copies.size(); ++own) {
    if (copies[own] == nullptr) continue;
    const CachedHeads& out = copies[own]->out;
    keep_apart(call, call(kPartNames[own].out, out.values), own, copies, options);
    if (out.scales) keep_apart(call, call("cache_scales", *out.scales), own, copies, options);
  }
}

}  // namespace

void rotate_heads(const Context& context, const HeadCopy& query, const HeadCopy& key,
                  const std::optional<HeadCopy>& value, const RotationOptions& options) {
  Call call("rotate_heads");
  const HeadShape shape = checked_heads(call("query", query.input).dtype(ops::kFloats));
  if (options.cos.has_value() != options.sin.has_value()) call.fail("`cos` needs `sin`");
  if (options.query_norm.has_value() != options.key_norm.has_value()) {
    call.fail("`norms` needs a weight for both the query and the key");
  }
  call.check_finite("eps", options.epsilon);
  if (options.epsilon < 0) call.fail("`eps` is negative");
  HeadRotation problem;
  problem.batch = shape.batch;
  problem.tokens = shape.tokens;
  problem.channels = shape.channels;
  problem.pairing = options.pairing;
  problem.epsilon = options.epsilon;
  const ops::TokenShape table{shape.batch, shape.tokens, shape.channels};
  problem.cos = ops::optional_row_operand(call, "cos", options.cos, table);
  problem.sin = ops::optional_row_operand(call, "sin", options.sin, table);

  const DType dtype = query.input.dtype;
  const std::int64_t* start = options.start ? as_position(call, "start", *options.start) : nullptr;
  auto& [queries, keys, values] = problem.parts;
  queries = as_part(call, kPartNames[0], query, problem, dtype, nullptr);
  keys = as_part(call, kPartNames[1], key, problem, dtype, start);
  if (value) values = as_part(call, kPartNames[2], *value, problem, dtype, start);
  queries.rotates = keys.rotates = options.cos.has_value();
  const ops::TokenShape vector{1, 1, shape.channels};
  queries.norm = ops::optional_row_operand(call, "norms", options.query_norm, vector);
  keys.norm = ops::optional_row_operand(call, "norms", options.key_norm, vector);
  keep_outputs_apart(call, {&query, &key, value ? &*value : nullptr}, options);
  if (shape.batch * shape.tokens > 0) ops::run(problem, call.device(), context);
}

std::size_t decode_attention_workspace_bytes(const TensorView& query) {
  if (query.device.kind == DeviceKind::Cpu || query.rank != 3) return 0;
  const auto floats = query.shape[0] * query.shape[1] * kMaxKeySplits * (query.shape[2] + 2);
  return floats * sizeof(float) + kWorkspaceAlignment;
}

void decode_attention(const Context& context, const TensorView& query_view, const CachedHeads& keys,
                      const CachedHeads& values, const TensorView& length,
                      const DecodeOptions& options, const TokenResult& out) {
  Call call("decode_attention");
  const Argument query = call("query", query_view).rank(3);
  const ops::TokenShape queries = ops::token_shape(query);
  const Argument key_values = call("keys", keys.values);
  const HeadShape cache = checked_heads(key_values);
  key_values.shape({queries.batch, cache.heads, cache.tokens, queries.columns});
  if (queries.tokens == 0 || queries.tokens % cache.heads != 0) {
    query.fail_shape("a multiple of the keys' " + std::to_string(cache.heads) + " heads");
  }
  call("values", values.values).dtype(key_values->dtype).shaped_like(key_values);
  if (cache.tokens > kMaxCapacity) key_values.fail_shape("at most 2^30 tokens");
  if (options.window < 0) call.fail("`window` is negative");

  DecodeAttention problem;
  problem.query = ops::as_row_operand(query, queries);
  problem.out =
      ops::as_token_output(call, out, query, {1, queries.batch, queries.tokens * cache.channels});
  problem.heads = static_cast<int>(queries.tokens);
  problem.key_heads = static_cast<int>(cache.heads);
  problem.channels = cache.channels;
  problem.capacity = cache.tokens;
  problem.keys = as_cache(call, "keys", keys, cache, query->dtype);
  problem.values = as_cache(call, "values", values, cache, query->dtype);
  problem.length = as_position(call, "length", length);
  problem.window = options.window;
  problem.scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(cache.channels)));
  call.check_finite("scale", problem.scale);
  if (options.mask) {
    const Argument mask = call("mask", *options.mask);
    if (mask->dtype != DType::UInt8) mask.fail("dtype " + to_string(mask->dtype), "bool");
    problem.mask = ops::as_matrix(mask.shape({queries.batch, cache.tokens})).matrix;
  }
  ops::check_outputs(call, out, [&](const Argument& output) {
    output.apart_from(key_values).apart_from("cache_scales", keys.scales);
    output.apart_from("values", values.values).apart_from("cache_scales", values.scales);
    output.apart_from("length", length).apart_from("mask", options.mask);
  });
  if (queries.batch == 0) return;
  if (const std::size_t bytes = decode_attention_workspace_bytes(query_view); bytes > 0) {
    ops::check_workspace(call, context, bytes);
    problem.workspace = static_cast<float*>(ops::aligned_workspace(context, kWorkspaceAlignment));
  }
  ops::run(problem, call.device(), context);
}

}  // namespace narrowbit
