// The quantizers of attention's operands.
#include <cstdint>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"

namespace narrowbit::cpu {
namespace {

float at(const HeadTensor& tensor, std::int64_t b, std::int64_t h, std::int64_t t, int c) {
  return load_float(tensor.data, tensor.dtype, tensor.offset(b, h, t, c));
}

template <class Body>
void for_each_head(const HeadShape& shape, const Body& body) {
  parallel_for(shape.batch * shape.heads, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) body(i, i / shape.heads, i % shape.heads);
  });
}

float mean_of(const HeadTensor& input, std::int64_t tokens, std::int64_t b, std::int64_t h, int c) {
  double sum = 0;
  for (std::int64_t t = 0; t < tokens; ++t) sum += at(input, b, h, t, c);
  return channel_mean(sum, tokens);
}

}  // namespace

void run(const TokenGroupQuantization& p) {
  for_each_head(p.shape, [&](std::int64_t i, std::int64_t b, std::int64_t h) {
    for (std::int64_t g = 0; g < p.groups; ++g) {
      const auto each = [&](auto visit) {
        for (std::int64_t t = g * p.group; t < smaller(p.shape.tokens, (g + 1) * p.group); ++t) {
          for (int c = 0; c < p.shape.channels; ++c)
            visit(
                t, c,
                (at(p.input, b, h, t, c) - (p.mean.data == nullptr ? 0 : at(p.mean, b, h, 0, c))) *
                    p.factor);
        }
      };
      std::uint32_t amax = 0;
      each([&](std::int64_t, int, float z) { amax = larger(amax, magnitude_bits(z)); });
      const Coding coding = token_group_coding(float_from_bits(amax));
      p.scales[i * p.groups + g] = coding.scale;
      each([&](std::int64_t t, int c, float z) {
        static_cast<std::uint8_t*>(p.codes.data)[p.codes.offset(b, h, t, c)] =
            encode_value(z, coding, DType::Int8, false);
      });
    }
  });
}

void run(const MeanSubtraction& p) {
  for_each_head(p.shape, [&](std::int64_t i, std::int64_t b, std::int64_t h) {
    for (int c = 0; c < p.shape.channels; ++c) {
      store_float(p.mean, p.input.dtype, i * p.shape.channels + c,
                  mean_of(p.input, p.shape.tokens, b, h, c));
      const float mean = load_float(p.mean, p.input.dtype, i * p.shape.channels + c);
      for (std::int64_t t = 0; t < p.shape.tokens; ++t) {
        float value = at(p.input, b, h, t, c) - mean;
        if (p.input.dtype == DType::BFloat16) value = BFloat16::decode(BFloat16::encode(value));
        store_float(p.output.data, DType::Float16, p.output.offset(b, h, t, c), value);
      }
    }
  });
}

void run(const ChannelQuantization& p) {
  for_each_head(p.shape, [&](std::int64_t i, std::int64_t b, std::int64_t h) {
    for (int c = 0; c < p.shape.channels; ++c) {
      const float mean = p.means == nullptr ? 0 : mean_of(p.input, p.shape.tokens, b, h, c);
      float low = at(p.input, b, h, 0, c);
      float high = low;
      for (std::int64_t t = 0; t < p.shape.tokens; ++t) {
        const float value = at(p.input, b, h, t, c);
        low = is_nan(value) ? value : smaller(low, value);
        high = is_nan(value) ? value : larger(high, value);
      }
      const Coding coding = channel_coding(low, high, mean, p.max_code);
      p.scales[i * p.shape.channels + c] = coding.scale;
      if (p.means != nullptr) p.means[i * p.shape.channels + c] = mean;
      for (std::int64_t t = 0; t < round_up(p.shape.tokens, kTokenPadding); ++t) {
        static_cast<std::uint8_t*>(p.codes.data)[p.codes.offset(b, h, shuffled_position(t), c)] =
            t >= p.shape.tokens || coding.factor == 0
                ? 0
                : Fp8::encode((at(p.input, b, h, t, c) - mean) * coding.factor);
      }
    }
  });
}

}  // namespace narrowbit::cpu
