// out = softmax(query * key^T * scale + mask) * value.
#pragma once

#include <cstdint>

#include "formats/arithmetic.hpp"
#include "formats/floats.hpp"
#include "narrowbit/attention.hpp"
#include "problems/heads.hpp"

namespace narrowbit {

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2 = 0.69314718F;
// Token indices fit 32 bits with room for padding; offsets need not.
inline constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;

// An additive mask in powers of two. A dtype's lowest value must stay finite: a row that has it
// everywhere is uniform, not empty.
NARROWBIT_INLINE float base_two_bias(float bias) {
  return is_finite(bias) ? clamped(bias * kLog2E, -kMaxFloat, kMaxFloat) : bias;
}

// Padding and the unused part of a cache may hold anything, which must not coarsen the codes of
// real tokens. So a value counts as zero if its key's bias is -inf for every query, and a key if
// its bias is always below this, where it absorbs any score.
inline constexpr float kAbsorbingBias = -1e30F;

struct SequenceStarts {
  const void* data = nullptr;  // not yet checked on a GPU
  DType dtype = DType::Int32;

  [[nodiscard]] NARROWBIT_INLINE std::int64_t at(std::int64_t index) const {
    return dtype == DType::Int32 ? static_cast<const std::int32_t*>(data)[index]
                                 : static_cast<const std::int64_t*>(data)[index];
  }
};

// `out` has at least one element. There may be no keys.
struct Attention {
  std::int64_t batch = 0;
  std::int64_t query_heads = 0;
  std::int64_t key_heads = 0;
  std::int64_t queries = 0;  // at most kMaxTokens, like the keys
  std::int64_t keys = 0;
  int channels = 0;  // of the query and the key
  int value_channels = 0;
  HeadTensor query;
  HeadTensor key;
  HeadTensor value;
  HeadTensor out;
  HeadTensor mask;  // its tokens are the queries and its channels the keys; may be null
  float scale = 1;  // finite, of any sign
  Causal causal = Causal::None;
  bool smooth_keys = true;
  // If packed, the batch is 1, there is no mask, and a query outside every sequence sees no key.
  std::int64_t packed_sequences = 0;
  SequenceStarts query_starts;
  SequenceStarts key_starts;
  float* log_sum_exp = nullptr;  // [batch, query_heads, queries]; may be null
  void* workspace = nullptr;     // aligned to kWorkspaceAlignment

  static constexpr int kWorkspaceAlignment = 256;

  [[nodiscard]] NARROWBIT_INLINE bool is_packed() const { return query_starts.data != nullptr; }

  // In powers of two, at an offset into the mask.
  [[nodiscard]] NARROWBIT_INLINE float bias_at(std::int64_t offset) const {
    if (mask.dtype != DType::UInt8) return base_two_bias(load_float(mask.data, mask.dtype, offset));
    return static_cast<const std::uint8_t*>(mask.data)[offset] != 0 ? 0.0F : minus_infinity();
  }
};

// Query i of a sequence sees its keys up to i + this.
NARROWBIT_INLINE std::int64_t diagonal_shift(Causal causal, std::int64_t queries,
                                             std::int64_t keys) {
  if (causal == Causal::None) return keys;
  return causal == Causal::TopLeft ? 0 : keys - queries;
}

}  // namespace narrowbit
