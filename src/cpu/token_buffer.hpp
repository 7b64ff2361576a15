// Moves runs of up to kTokenRun tokens of a head between tensors and floats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/kernels/table.hpp"
#include "cpu/scratch.hpp"
#include "cpu/strided.hpp"
#include "problems/heads.hpp"

namespace narrowbit::cpu {

// A value for each channel, followed by zeros.
struct ChannelValues {
  alignas(kChunk) float at[kMaxHeadSize] = {};
};

inline constexpr ChannelValues kNoMean;
// Its reciprocal is finite, with room to spare.
inline constexpr float kLeastTokenScale = 0x1p-100F;

// One object serves one thread. Offsets are in elements, and lead to a run's first token.
class TokenBuffer {
 public:
  TokenBuffer(const Kernels& kernels, const HeadTensor& source, int channels);

  [[nodiscard]] std::int64_t width() const { return width_; }
  [[nodiscard]] float* row(std::int64_t token) const { return values_.data() + token * width_; }

  // Puts (source - mean) * factor in the rows, and returns their largest magnitude.
  float load(std::int64_t offset, std::int64_t tokens, const ChannelValues& mean = kNoMean,
             float factor = 1);
  // Loads one token from each offset.
  void gather(std::span<const std::int64_t> offsets);
  void clear(std::int64_t first_row, std::int64_t rows) const;
  // Divides each row by a scale that takes it to the range of int8. `tokens` is a multiple of 4.
  void normalize(std::int64_t tokens, float* scales) const;

  [[nodiscard]] ChannelSummary summarize_source(std::int64_t offset, std::int64_t tokens);
  [[nodiscard]] ChannelSummary summarize(std::int64_t tokens) const;

  // Calls `convert(floats, count, out)` to fill `tokens` tokens of `tensor` from the rows.
  template <class Convert>
  void write(const HeadTensor& tensor, std::int64_t offset, std::int64_t tokens,
             const Convert& convert) const {
    Runs out(tensor.data, tensor.dtype, tensor.channel_stride, channels_);
    const std::int64_t size = element_bytes(tensor.dtype);
    const bool is_one_run =
        tensor.channel_stride == 1 && tensor.token_stride == width_ && channels_ == width_;
    const std::int64_t count = is_one_run ? tokens * width_ : channels_;
    for (std::int64_t token = 0; token < (is_one_run ? 1 : tokens); ++token) {
      if (!is_one_run)
        prefetch_later_row(
            static_cast<std::byte*>(tensor.data) + (offset + token * tensor.token_stride) * size,
            tensor.token_stride * size, channels_ * size);
      out.write(offset + token * tensor.token_stride, count,
                [&](void* run) { convert(row(token), count, run); });
    }
  }

  // Writes the int8 codes of the rows times `factor`.
  void encode_tokens(std::int64_t tokens, float factor, const HeadTensor& codes,
                     std::int64_t offset) const;
  // Kernels::encode_channels, turned to codes [channels rounded up to 4][kTokenRun].
  void encode_channels(std::int64_t tokens, const ChannelValues& factors, DType dtype,
                       Word* codes) const;

 private:
  TokenRows read(std::int64_t offset, std::int64_t tokens);
  void copy_token(std::int64_t offset, std::int64_t row);
  [[nodiscard]] TokenRows copied(std::int64_t tokens) const;

  const Kernels& kernels_;
  HeadTensor source_;
  int channels_;
  std::int64_t width_;
  Scratch<float> values_;
  Scratch<std::byte> copies_;
  Scratch<Word> quads_;
};

}  // namespace narrowbit::cpu
