// Rotary embeddings, the key-value cache, and attention of one new token to it.
//
// Head sizes are multiples of 16 up to kMaxHeadSize, and layouts are limited as in fused.hpp.
// Positions are read on the device, so one CUDA graph serves every step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "narrowbit/context.hpp"
#include "narrowbit/fused.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

// [batch, heads, length, channels]. With `scales`, fp32 [batch, heads, length], it holds fp8 codes.
struct CachedHeads {
  TensorView values;
  std::optional<TensorView> scales{};
};

struct HeadCopy {
  TensorView input;  // [batch, heads, tokens, channels]
  CachedHeads out;   // may be exactly the input, unless there is a `start`
};

// Which two channels turn together: i and i + channels / 2, or 2i and 2i + 1.
enum class Pairing : std::uint8_t { Halves, Neighbours };

// The tables are [batch or 1, tokens, channels], and the norms' weights [channels], of any float
// dtype. Each comes with its partner or not at all.
struct RotationOptions {
  std::optional<TensorView> cos{};
  std::optional<TensorView> sin{};
  Pairing pairing = Pairing::Halves;
  std::optional<TensorView> query_norm{};
  std::optional<TensorView> key_norm{};
  float epsilon = 1e-6F;
  std::optional<TensorView> start{};  // one int64
};

// Applies RMSNorm and then the rotation to each head of `query` and `key`, and copies `value`. Keys
// and values go to the tokens from `start` on; those that fall outside their output are dropped.
void rotate_heads(const Context& context, const HeadCopy& query, const HeadCopy& key,
                  const std::optional<HeadCopy>& value, const RotationOptions& options);

struct DecodeOptions {
  std::optional<float> scale{};      // by default 1 / sqrt(channels)
  std::optional<TensorView> mask{};  // uint8 [batch, capacity]; 0 hides a key
  std::int64_t window = 0;           // if positive, only so many of the last keys are seen
};

// Attention of `query` [batch, heads, channels] to the first `length` (one int64) tokens of the
// cache, into `out` [batch, heads * channels]. What no query sees may hold anything. A query that
// sees no key gets 0, and a length outside the cache gives NaN.
void decode_attention(const Context& context, const TensorView& query, const CachedHeads& keys,
                      const CachedHeads& values, const TensorView& length,
                      const DecodeOptions& options, const TokenResult& out);

// The size of Context::workspace that `decode_attention` needs. Any alignment will do.
std::size_t decode_attention_workspace_bytes(const TensorView& query);

}  // namespace narrowbit
