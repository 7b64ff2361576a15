// Attention with 8-bit products. Tensors are [batch, heads, tokens, channels] with any strides, so
// another layout is a transposed view.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "narrowbit/context.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

inline constexpr std::int64_t kMaxHeadSize = 256;

// Where the diagonal lies when there are more keys than queries, or fewer.
enum class Causal : std::uint8_t {
  None,
  TopLeft,      // the first query sees the first key alone, as with PyTorch's is_causal
  BottomRight,  // the last query sees every key, as in decoding with a cache
};

// Sequences that follow each other along the tokens of a batch of one. Both tensors are contiguous
// int32 or int64 [sequences + 1], and sequence i has the tokens from starts[i] up to starts[i + 1].
// Starts that fall, or lie outside the tokens, throw on a CPU and make every result NaN on a GPU.
struct PackedSequences {
  TensorView query_starts;
  TensorView key_starts;
};

struct AttentionOptions {
  std::optional<float> scale{};  // 1 / sqrt(channels) if absent
  Causal causal = Causal::None;
  // Broadcasts to [batch, query heads, queries, keys]. UInt8 hides a key where it is 0; a
  // float dtype is added to the scaled scores. Not with `packed`.
  std::optional<TensorView> mask{};
  std::optional<PackedSequences> packed{};
  // Quantizes the keys less their mean, which changes no softmax and saves the codes' range.
  bool smooth_keys = true;
  // An output: contiguous fp32 [batch, query heads, queries], in natural logarithms.
  std::optional<TensorView> log_sum_exp{};
};

// out = softmax(query * key^T * scale + mask) * value, within a tolerance. All four share one of
// fp16, bf16 and fp32. The query's heads are a multiple of the key's, and the value's channels may
// differ from the key's. A query that sees no key gets 0, and a log-sum-exp of -inf.
void attention(const Context& context, const TensorView& query, const TensorView& key,
               const TensorView& value, const AttentionOptions& options, const TensorView& out);

// The size of Context::workspace that `attention` needs. Any alignment will do.
std::size_t attention_workspace_bytes(const TensorView& query, const TensorView& key,
                                      const TensorView& value, const AttentionOptions& options);

// Names the kernel that `attention` would run for these arguments, and runs nothing.
std::string attention_kernel(const TensorView& query, const TensorView& key,
                             const TensorView& value, const AttentionOptions& options);

}  // namespace narrowbit
