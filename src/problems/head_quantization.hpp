// The quantizers of attention's operands, with the formulas that every back end shares. Inputs are
// fp16 or bf16, and no size is 0.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "formats/arithmetic.hpp"
#include "formats/codes.hpp"
#include "formats/coding.hpp"
#include "problems/heads.hpp"

namespace narrowbit {

// An `amax` that is not finite gives a scale that is not finite.
NARROWBIT_INLINE Coding token_group_coding(float amax) {
  const float range = larger(amax, 1e-7F);
  return {range / Int8::kMax, Int8::kMax / range, 0, false};
}

// codes = int8((input - mean) * factor * coding.factor), with one coding for each run of `group`
// tokens of a head. Only one of `mean` and `factor` is in use.
struct TokenGroupQuantization {
  HeadShape shape;
  HeadTensor input;
  HeadTensor mean;  // in the input's dtype, with a token stride of 0; may be null
  float factor = 1;
  int group = 0;            // 16, 32, 64 or 128
  std::int64_t groups = 0;  // of a head; those past the last token get the scale of zeros
  HeadTensor codes;
  float* scales = nullptr;  // [batch, heads, groups]
};

// The order of the sum is free.
NARROWBIT_INLINE float channel_mean(double sum, std::int64_t tokens) {
  return static_cast<float>(sum / static_cast<double>(tokens));
}

// output = fp16(input - mean), where the mean and the difference are rounded to the input's dtype.
struct MeanSubtraction {
  HeadShape shape;
  HeadTensor input;
  HeadTensor output;
  void* mean = nullptr;       // [batch, heads, channels], in the input's dtype
  void* workspace = nullptr;  // see cuda::channel_workspace_bytes; null on a CPU
};

// `low` and `high` are NaN if the channel holds a NaN. A factor of 0 means codes of +0.
NARROWBIT_INLINE Coding channel_coding(float low, float high, float mean, float max_code) {
  const float range =
      float_from_bits(larger(magnitude_bits(high - mean), magnitude_bits(low - mean)));
  const float factor = max_code / range;
  if (is_finite(range) && !is_finite(factor)) return {0, 0, 0, false};
  return {range / max_code, factor, 0, false};
}

inline constexpr int kTokenPadding = 64;

// Where a token goes within its aligned run of 16, to suit the fp8 tensor cores.
NARROWBIT_INLINE constexpr std::int64_t shuffled_position(std::int64_t token) {
  return (token & ~std::int64_t{14}) | (token & 6) << 1 | (token & 8) >> 2;
}

// The code of a token, at its shuffled position, is fp8((input - mean) * coding.factor).
struct ChannelQuantization {
  HeadShape shape;
  HeadTensor input;
  float max_code = Fp8::kMax;
  HeadTensor codes;           // tokens have a stride of 1 and are padded with 0 to kTokenPadding
  float* scales = nullptr;    // [batch, heads, channels]
  float* means = nullptr;     // likewise; null means that none is subtracted
  void* workspace = nullptr;  // see cuda::channel_workspace_bytes; null on a CPU
};

}  // namespace narrowbit
