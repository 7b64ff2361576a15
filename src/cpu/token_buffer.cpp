#include "cpu/token_buffer.hpp"

#include <algorithm>

namespace narrowbit::cpu {
namespace {

constexpr std::int64_t kQuads = kTokenRun / 4;

}  // namespace

TokenBuffer::TokenBuffer(const Kernels& kernels, const HeadTensor& source, int channels)
    : kernels_(kernels),
      source_(source),
      channels_(channels),
      width_(token_width(channels)),
      values_(kTokenRun * width_ + kChunk),  // so that each row is a buffer
      copies_(kTokenRun * channels * element_bytes(source.dtype)),
      quads_(kQuads * width_) {}

void TokenBuffer::copy_token(std::int64_t offset, std::int64_t row) {
  const int size = element_bytes(source_.dtype);
  copy_strided(static_cast<const std::byte*>(source_.data) + offset * size, source_.channel_stride,
               copies_.data() + row * channels_ * size, 1, channels_, size);
}

TokenRows TokenBuffer::copied(std::int64_t tokens) const {
  return {copies_.data(), source_.dtype, channels_, tokens, channels_};
}

TokenRows TokenBuffer::read(std::int64_t offset, std::int64_t tokens) {
  if (source_.channel_stride == 1) {
    return {static_cast<const std::byte*>(source_.data) + offset * element_bytes(source_.dtype),
            source_.dtype, source_.token_stride, tokens, channels_};
  }
  for (std::int64_t token = 0; token < tokens; ++token)
    copy_token(offset + token * source_.token_stride, token);
  return copied(tokens);
}

float TokenBuffer::load(std::int64_t offset, std::int64_t tokens, const ChannelValues& mean,
                        float factor) {
  return float_from_bits(kernels_.widen_tokens(read(offset, tokens), mean.at, factor, row(0)));
}

void TokenBuffer::gather(std::span<const std::int64_t> offsets) {
  for (std::int64_t i = 0; i < std::ssize(offsets); ++i) copy_token(offsets[i], i);
  kernels_.widen_tokens(copied(std::ssize(offsets)), kNoMean.at, 1, row(0));
}

void TokenBuffer::normalize(std::int64_t tokens, float* scales) const {
  kernels_.measure_tokens(row(0), tokens, width_, nullptr, scales);
  for (float& scale : std::span(scales, tokens))
    scale = larger(scale / Int8::kMax, kLeastTokenScale);
  kernels_.divide_tokens(row(0), tokens, width_, scales);
}

void TokenBuffer::clear(std::int64_t first_row, std::int64_t rows) const {
  std::fill_n(row(first_row), rows * width_, 0.0F);
}

ChannelSummary TokenBuffer::summarize_source(std::int64_t offset, std::int64_t tokens) {
  ChannelSummary summary;
  kernels_.summarize_channels(read(offset, tokens), summary);
  return summary;
}

ChannelSummary TokenBuffer::summarize(std::int64_t tokens) const {
  ChannelSummary summary;
  kernels_.summarize_channels({row(0), DType::Float32, width_, tokens, static_cast<int>(width_)},
                              summary);
  return summary;
}

void TokenBuffer::encode_tokens(std::int64_t tokens, float factor, const HeadTensor& codes,
                                std::int64_t offset) const {
  const Coding coding{.factor = factor, .divides = false};
  write(codes, offset, tokens, [&](const float* values, std::int64_t count, void* out) {
    kernels_.encode(values, count, coding, DType::Int8, /*truncates=*/false,
                    static_cast<std::uint8_t*>(out));
  });
}

void TokenBuffer::encode_channels(std::int64_t tokens, const ChannelValues& factors, DType dtype,
                                  Word* codes) const {
  kernels_.encode_channels(row(0), tokens, channels_, factors.at, dtype, quads_.data());
  kernels_.transpose(quads_.data(), width_, kQuads, channels_, codes, kQuads);
}

}  // namespace narrowbit::cpu
