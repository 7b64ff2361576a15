#include "narrowbit/attention.hpp"

#include <array>
#include <cmath>
#include <string>

#include "ops/checks.hpp"
#include "ops/heads.hpp"
#include "ops/operands.hpp"

namespace narrowbit {
namespace {

using ops::Argument;
using ops::Call;

constexpr DType kMasks[] = {DType::UInt8, DType::Float16, DType::BFloat16, DType::Float32};

const char* name_of(const AttentionOptions& options) {
  return options.packed ? "packed_attention" : "attention";
}

HeadShape operand_shape(const Argument& operand) {
  const HeadShape shape = ops::head_shape(operand);
  if (shape.tokens > kMaxTokens) {
    operand.fail_shape("at most " + std::to_string(kMaxTokens) + " tokens");
  }
  return shape;
}

void describe_operands(Attention& problem, const Argument& query, const Argument& key,
                       const Argument& value) {
  const HeadShape q = operand_shape(query.dtype(ops::kFloats));
  const HeadShape k = operand_shape(key.dtype(query->dtype));
  const HeadShape v = operand_shape(value.dtype(query->dtype));
  if (k.batch != q.batch) key.fail_shape("a batch of " + std::to_string(q.batch) + " like `query`");
  if (k.channels != q.channels) {
    key.fail_shape(std::to_string(q.channels) + " channels like `query`");
  }
  if (k.heads == 0 ? q.heads != 0 : q.heads % k.heads != 0) {
    key.fail_shape("a number of heads that divides the " + std::to_string(q.heads) + " of `query`");
  }
  if (v.batch != k.batch || v.heads != k.heads || v.tokens != k.tokens) {
    value.fail_shape("the batch, heads and tokens of `key`, whose shape is " +
                     ops::shape_text(key.view()));
  }
  problem.batch = q.batch;
  problem.query_heads = q.heads;
  problem.key_heads = k.heads;
  problem.queries = q.tokens;
  problem.keys = k.tokens;
  problem.channels = q.channels;
  problem.value_channels = v.channels;
  problem.query = ops::as_heads(query.view());
  problem.key = ops::as_heads(key.view());
  problem.value = ops::as_heads(value.view());
}

void describe_mask(Attention& problem, const Argument& mask) {
  const std::array scores{problem.batch, problem.query_heads, problem.queries, problem.keys};
  mask.dtype(kMasks).rank(0, 4);
  for (int axis = 0; axis < mask->rank; ++axis) {
    if (mask->shape[axis] != 1 && mask->shape[axis] != scores[4 - mask->rank + axis]) {
      mask.fail_shape("one that broadcasts to " + ops::shape_text(scores));
    }
  }
  problem.mask = ops::as_heads(mask.view());
}

SequenceStarts as_starts(const Argument& starts) {
  starts.dtype(ops::kIndices).rank(1).contiguous();
  if (starts->numel() == 0) starts.fail_shape("one element more than there are sequences");
  return {starts->data, starts->dtype};
}

// Checks all but the outputs, and reads no tensor memory. Until there is an `out`, the problem has
// the layout of a contiguous one.
Attention describe(Call& call, const TensorView& query_view, const TensorView& key_view,
                   const TensorView& value_view, const AttentionOptions& options) {
  const Argument query = call("query", query_view);
  const Argument key = call("key", key_view);
  Attention problem;
  describe_operands(problem, query, key, call("value", value_view));
  problem.out = ops::as_heads(TensorView::contiguous(
      nullptr, query->dtype,
      {problem.batch, problem.query_heads, problem.queries, problem.value_channels}));
  problem.scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(problem.channels)));
  call.check_finite("scale", problem.scale);
  if (options.causal > Causal::BottomRight) {
    call.fail("`causal` is unknown: " + std::to_string(static_cast<int>(options.causal)));
  }
  problem.causal = options.causal;
  problem.smooth_keys = options.smooth_keys;
  if (options.mask) describe_mask(problem, call("mask", *options.mask));
  if (options.packed) {
    if (options.mask) call.fail("`mask` was given, but packed sequences take none");
    if (problem.batch != 1) query.fail_shape("a batch of 1 to hold packed sequences");
    const Argument query_starts = call("query_starts", options.packed->query_starts);
    const Argument key_starts = call("key_starts", options.packed->key_starts);
    problem.query_starts = as_starts(query_starts);
    problem.key_starts = as_starts(key_starts.shaped_like(query_starts));
    problem.packed_sequences = query_starts->numel() - 1;
  }
  return problem;
}

void check_starts(const Argument& argument, const SequenceStarts& starts, std::int64_t tokens) {
  std::int64_t least = 0;
  for (std::int64_t i = 0; i < argument->numel(); ++i) {
    const std::int64_t start = starts.at(i);
    if (start < least || start > tokens) {
      argument.fail(std::to_string(start) + " at index " + std::to_string(i),
                    "values that never fall, from 0 to the " + std::to_string(tokens) + " tokens");
    }
    least = start;
  }
}

bool is_empty(const Attention& problem) {
  return problem.batch == 0 || problem.query_heads == 0 || problem.queries == 0;
}

std::size_t workspace_bytes(const Attention& problem, Device device) {
  if (device.kind == DeviceKind::Cpu || is_empty(problem)) return 0;
  return cuda::workspace_bytes(problem, device.index) + Attention::kWorkspaceAlignment;
}

}  // namespace

void attention(const Context& context, const TensorView& query, const TensorView& key,
               const TensorView& value, const AttentionOptions& options,
               const TensorView& out_view) {
  Call call(name_of(options));
  Attention problem = describe(call, query, key, value, options);
  const auto check_apart_from_inputs = [&](const Argument& output) {
    output.apart_from(call("query", query)).apart_from(call("key", key));
    output.apart_from(call("value", value));
    if (options.mask) output.apart_from(call("mask", *options.mask));
    if (!options.packed) return;
    output.apart_from(call("query_starts", options.packed->query_starts));
    output.apart_from(call("key_starts", options.packed->key_starts));
  };
  const Argument out = call("out", out_view).dtype(query.dtype);
  out.shape({problem.batch, problem.query_heads, problem.queries, problem.value_channels});
  check_apart_from_inputs(out.writable());
  problem.out = ops::as_heads(out_view);
  if (options.log_sum_exp) {
    const Argument sums = call("log_sum_exp", *options.log_sum_exp).dtype(DType::Float32);
    sums.shape({problem.batch, problem.query_heads, problem.queries}).contiguous();
    check_apart_from_inputs(sums.apart_from(out));
    problem.log_sum_exp = static_cast<float*>(sums->data);
  }
  if (options.packed && call.device().kind == DeviceKind::Cpu) {
    check_starts(call("query_starts", options.packed->query_starts), problem.query_starts,
                 problem.queries);
    check_starts(call("key_starts", options.packed->key_starts), problem.key_starts, problem.keys);
  }
  if (is_empty(problem)) return;
  if (const std::size_t needed = workspace_bytes(problem, call.device()); needed != 0) {
    ops::check_workspace(call, context, needed);
    problem.workspace = ops::aligned_workspace(context, Attention::kWorkspaceAlignment);
  }
  ops::run(problem, call.device(), context);
}

std::size_t attention_workspace_bytes(const TensorView& query, const TensorView& key,
                                      const TensorView& value, const AttentionOptions& options) {
  Call call(name_of(options));
  return workspace_bytes(describe(call, query, key, value, options), query.device);
}

std::string attention_kernel(const TensorView& query, const TensorView& key,
                             const TensorView& value, const AttentionOptions& options) {
  Call call(name_of(options));
  const Attention problem = describe(call, query, key, value, options);
  if (is_empty(problem)) return "none";
  return query.device.kind == DeviceKind::Cpu ? cpu::kernel_name(problem)
                                              : cuda::kernel_name(problem, query.device.index);
}

}  // namespace narrowbit
