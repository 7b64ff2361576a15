// The quantizers of attention's operands.
#include <cstdint>
#include <cstring>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/token_buffer.hpp"

namespace narrowbit::cpu {
namespace {

// Tokens of one head. Their bounds do not depend on the threads, so neither do sums.
struct Span {
  static constexpr std::int64_t kTokens = 8 * kTokenRun;

  std::int64_t index;
  std::int64_t head_index;  // among the heads of the whole batch
  std::int64_t batch;
  std::int64_t head;
  std::int64_t first;
  std::int64_t count;

  // Calls `body(first token, count)`.
  template <class Body>
  void for_each(std::int64_t length, const Body& body) const {
    for_each_run(count, length,
                 [&](std::int64_t begin, std::int64_t tokens) { body(first + begin, tokens); });
  }

  [[nodiscard]] std::int64_t offset(const HeadTensor& tensor, std::int64_t token) const {
    return tensor.offset(batch, head, token);
  }
};

// Calls `body(buffer, span)` on many threads.
template <class Body>
void for_each_span(const Kernels& kernels, const HeadShape& shape, const HeadTensor& input,
                   const Body& body) {
  const std::int64_t spans = ceil_div(shape.tokens, Span::kTokens);
  const std::int64_t grain =
      elementwise_grain(smaller(shape.tokens, Span::kTokens) * shape.channels);
  parallel_for(shape.batch * shape.heads * spans, grain, [&](std::int64_t begin, std::int64_t end) {
    TokenBuffer buffer(kernels, input, shape.channels);
    for (std::int64_t index = begin; index < end; ++index) {
      const std::int64_t head = index / spans;
      const std::int64_t first = index % spans * Span::kTokens;
      body(buffer, Span{index, head, head / shape.heads, head % shape.heads, first,
                        smaller(Span::kTokens, shape.tokens - first)});
    }
  });
}

struct ChannelTotal {
  double sum = 0;
  float low = kMaxFloat;
  float high = -kMaxFloat;

  void add(const ChannelTotal& part) {
    sum += part.sum;
    low = is_nan(part.low) ? part.low : smaller(low, part.low);
    high = is_nan(part.high) ? part.high : larger(high, part.high);
  }
};

// [batch, heads, channels]
std::vector<ChannelTotal> channel_totals(const Kernels& kernels, const HeadShape& shape,
                                         const HeadTensor& input) {
  const std::int64_t heads = shape.batch * shape.heads;
  const std::int64_t spans = ceil_div(shape.tokens, Span::kTokens);
  std::vector<ChannelTotal> parts(heads * spans * shape.channels);
  for_each_span(kernels, shape, input, [&](TokenBuffer& buffer, const Span& span) {
    ChannelTotal* const part = &parts[span.index * shape.channels];
    span.for_each(kTokenRun, [&](std::int64_t first, std::int64_t tokens) {
      const ChannelSummary run = buffer.summarize_source(span.offset(input, first), tokens);
      for (int c = 0; c < shape.channels; ++c) {
        part[c].add({double{run.shares[c]} * kTokenRun, run.lows[c], run.highs[c]});
      }
    });
  });
  if (spans == 1) return parts;
  std::vector<ChannelTotal> totals(heads * shape.channels);
  for (std::int64_t span = 0; span < heads * spans; ++span) {
    for (int c = 0; c < shape.channels; ++c) {
      totals[span / spans * shape.channels + c].add(parts[span * shape.channels + c]);
    }
  }
  return totals;
}

}  // namespace

void run(const TokenGroupQuantization& problem) {
  const Kernels& kernels = active_kernels();
  const HeadShape& shape = problem.shape;
  for_each_span(kernels, shape, problem.input, [&](TokenBuffer& buffer, const Span& span) {
    ChannelValues mean;
    for (int c = 0; c < shape.channels && problem.mean.data != nullptr; ++c) {
      mean.at[c] = load_float(problem.mean.data, problem.mean.dtype,
                              problem.mean.offset(span.batch, span.head, 0, c));
    }
    float* const scales = problem.scales + span.head_index * problem.groups;
    span.for_each(problem.group, [&](std::int64_t first, std::int64_t tokens) {
      const Coding coding = token_group_coding(
          buffer.load(span.offset(problem.input, first), tokens, mean, problem.factor));
      scales[first / problem.group] = coding.scale;
      buffer.encode_tokens(tokens, coding.factor, problem.codes, span.offset(problem.codes, first));
    });
    if (span.first != 0) return;
    for (std::int64_t group = ceil_div(shape.tokens, problem.group); group < problem.groups;
         ++group) {
      scales[group] = token_group_coding(0).scale;
    }
  });
}

void run(const MeanSubtraction& problem) {
  // Their floats stay in L1.
  constexpr std::int64_t kTokens = 16;
  const Kernels& kernels = active_kernels();
  const HeadShape& shape = problem.shape;
  const DType dtype = problem.input.dtype;
  const std::vector<ChannelTotal> totals = channel_totals(kernels, shape, problem.input);
  for (std::int64_t i = 0; i < std::ssize(totals); ++i) {
    store_float(problem.mean, dtype, i, channel_mean(totals[i].sum, shape.tokens));
  }
  for_each_span(kernels, shape, problem.input, [&](TokenBuffer& buffer, const Span& span) {
    ChannelValues mean;
    for (int c = 0; c < shape.channels; ++c) {
      mean.at[c] = load_float(problem.mean, dtype, span.head_index * shape.channels + c);
    }
    span.for_each(kTokens, [&](std::int64_t first, std::int64_t tokens) {
      buffer.load(span.offset(problem.input, first), tokens, mean);
      if (dtype == DType::BFloat16)
        kernels.round_to_bfloat16(buffer.row(0), tokens * buffer.width());
      buffer.write(problem.output, span.offset(problem.output, first), tokens,
                   [&](const float* values, std::int64_t count, void* out) {
                     kernels.narrow(values, count, DType::Float16, out);
                   });
    });
  });
}

void run(const ChannelQuantization& problem) {
  const Kernels& kernels = active_kernels();
  const HeadShape& shape = problem.shape;
  const std::vector<ChannelTotal> totals = channel_totals(kernels, shape, problem.input);
  for_each_span(kernels, shape, problem.input, [&](TokenBuffer& buffer, const Span& span) {
    ChannelValues mean;
    ChannelValues factors;
    for (int c = 0; c < shape.channels; ++c) {
      const std::int64_t slot = span.head_index * shape.channels + c;
      const ChannelTotal& total = totals[slot];
      if (problem.means != nullptr) mean.at[c] = channel_mean(total.sum, shape.tokens);
      const Coding coding = channel_coding(total.low, total.high, mean.at[c], problem.max_code);
      factors.at[c] = coding.factor;
      if (span.first != 0) continue;
      problem.scales[slot] = coding.scale;
      if (problem.means != nullptr) problem.means[slot] = mean.at[c];
    }
    constexpr std::int64_t kRowWords = kTokenRun / sizeof(Word);
    const Scratch<Word> codes(buffer.width() * kRowWords);
    span.for_each(kTokenRun, [&](std::int64_t first, std::int64_t tokens) {
      buffer.load(span.offset(problem.input, first), tokens, mean);
      buffer.encode_channels(tokens, factors, DType::Float8E4M3, codes.data());
      auto* const out =
          static_cast<std::uint8_t*>(problem.codes.data) + span.offset(problem.codes, first);
      for (int c = 0; c < shape.channels; ++c) {
        std::uint8_t* const row = out + c * problem.codes.channel_stride;
        prefetch_later_row(row, problem.codes.channel_stride, kTokenRun);
        for (std::int64_t i = 0; i < tokens; i += kTokenPadding) {
          std::memcpy(row + i, codes.data() + c * kRowWords + i / sizeof(Word), kTokenPadding);
        }
      }
    });
  });
}

}  // namespace narrowbit::cpu
