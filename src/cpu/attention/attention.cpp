// Attention, one query at a time.
#include <cmath>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"

namespace narrowbit::cpu {
namespace {

struct Sequence {
  std::int64_t first_query, queries, first_key, keys;
};

float quantize(const std::vector<float>& values, std::int8_t* codes) {
  std::uint32_t amax = 0;
  for (const float value : values) amax = larger(amax, magnitude_bits(value));
  const Coding coding = symmetric_coding(float_from_bits(amax), {});
  for (const float value : values)
    *codes++ = static_cast<std::int8_t>(encode_value(value, coding, DType::Int8, false));
  return coding.scale;
}

float at(const HeadTensor& tensor, std::int64_t b, std::int64_t h, std::int64_t t, int c) {
  return load_float(tensor.data, tensor.dtype, tensor.offset(b, h, t, c));
}

void attend(const Attention& p, std::int64_t b, std::int64_t head, const Sequence& s) {
  const std::int64_t group = p.query_heads / p.key_heads;
  const std::int64_t shift = diagonal_shift(p.causal, s.queries, s.keys);
  const int d = p.channels;
  const int dv = p.value_channels;
  const auto bias = [&](std::int64_t h, std::int64_t i, std::int64_t j) {
    if (j > i + shift) return minus_infinity();
    return p.mask.data == nullptr ? 0.0F : p.bias_at(p.mask.offset(b, h, i, j));
  };
  std::vector<char> live(s.keys);
  std::vector<double> sums(d);
  std::int64_t count = 0;
  for (std::int64_t j = 0; j < s.keys; ++j) {
    for (std::int64_t i = group * s.queries - 1; i >= 0 && live[j] == 0; --i) {
      live[j] = bias(head * group + i / s.queries, i % s.queries, j) < kAbsorbingBias ? 0 : 1;
    }
    count += live[j];
    for (int c = 0; c < d && live[j] != 0 && p.smooth_keys; ++c)
      sums[c] += at(p.key, b, head, s.first_key + j, c);
  }
  std::vector<float> mean(d), row(d), scales(s.keys), values(s.keys * dv), scores(s.keys),
      total(dv);
  std::vector<std::int8_t> codes(s.keys * d), query(d);
  for (int c = 0; c < d; ++c) mean[c] = channel_mean(sums[c], larger<std::int64_t>(count, 1));
  for (std::int64_t j = 0; j < s.keys; ++j) {
    for (int c = 0; c < d; ++c)
      row[c] = live[j] != 0 ? at(p.key, b, head, s.first_key + j, c) - mean[c] : 0;
    scales[j] = quantize(row, &codes[j * d]);
    for (int c = 0; c < dv; ++c) values[j * dv + c] = at(p.value, b, head, s.first_key + j, c);
  }
  for (std::int64_t h = head * group; h < (head + 1) * group; ++h) {
    for (std::int64_t i = 0; i < s.queries; ++i) {
      float restored = 0;
      for (int c = 0; c < d; ++c) row[c] = at(p.query, b, h, s.first_query + i, c);
      for (int c = 0; c < d; ++c) restored += row[c] * mean[c];
      const float factor = quantize(row, query.data()) * p.scale * kLog2E;
      float top = -kMaxFloat;
      for (std::int64_t j = 0; j < s.keys; ++j) {
        scores[j] = bias(h, i, j);
        if (scores[j] == minus_infinity()) continue;
        int dot = 0;
        for (int c = 0; c < d; ++c) dot += query[c] * codes[j * d + c];
        scores[j] += static_cast<float>(dot) * scales[j] * factor;
        top = larger(top, scores[j]);
      }
      float sum = 0;
      total.assign(dv, 0);
      for (std::int64_t j = 0; j < s.keys; ++j) {
        if (scores[j] == minus_infinity()) continue;
        const float weight = exp2f(scores[j] - top);
        sum += weight;
        for (int c = 0; c < dv; ++c) total[c] += weight * values[j * dv + c];
      }
      for (int c = 0; c < dv; ++c)
        store_float(p.out.data, p.out.dtype, p.out.offset(b, h, s.first_query + i, c),
                    sum == 0 ? 0 : total[c] / sum);
      if (p.log_sum_exp == nullptr) continue;
      p.log_sum_exp[(b * p.query_heads + h) * p.queries + s.first_query + i] =
          (log2f(sum) + top) * kLn2 + restored * p.scale;
    }
  }
}

}  // namespace

void run(const Attention& problem) {
  std::vector<Sequence> sequences{{0, problem.queries, 0, problem.is_packed() ? 0 : problem.keys}};
  for (std::int64_t i = 0; i < problem.packed_sequences; ++i) {
    const std::int64_t query = problem.query_starts.at(i);
    const std::int64_t key = problem.key_starts.at(i);
    sequences.push_back(
        {query, problem.query_starts.at(i + 1) - query, key, problem.key_starts.at(i + 1) - key});
  }
  parallel_for(problem.batch * problem.key_heads, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      for (const Sequence& sequence : sequences)
        attend(problem, i / problem.key_heads, i % problem.key_heads, sequence);
    }
  });
}

std::string kernel_name(const Attention& /*problem*/) { return "cpu scalar"; }

}  // namespace narrowbit::cpu
