// Attention of one new token to the cache. A thread takes a key head with all of its queries.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/fused/row.hpp"
#include "cpu/parallel.hpp"

namespace narrowbit::cpu {
namespace {

constexpr std::int64_t kTileKeys = 64;  // whose floats stay in L1 for all queries of the group

// One thread's buffers.
class GroupAttention {
 public:
  explicit GroupAttention(const DecodeAttention& problem)
      : problem_(problem),
        group_(problem.heads / problem.key_heads),
        width_(problem.channels),
        queries_(group_ * width_ + kChunk),
        keys_(kTileKeys * width_ + kChunk),
        values_(kTileKeys * width_ + kChunk) {}

  void run(std::int64_t batch, std::int64_t key_head, float* out) {
    const DecodeAttention::Keys seen = problem_.seen();
    std::fill_n(out, group_ * width_, seen.is_valid ? 0 : quiet_nan());
    std::vector<Softmax> softmaxes(group_);
    for (std::int64_t own = 0; own < group_; ++own) {
      kernels_.decode(problem_.query.row({batch, key_head * group_ + own}), problem_.query.dtype,
                      width_, 0, problem_.scale, queries_.data() + own * width_);
    }
    for (std::int64_t next = seen.first; next < seen.end;) {
      std::int64_t count = 0;
      for (; next < seen.end && count < kTileKeys; ++next) {
        if (!problem_.shows(batch, next)) continue;
        decode(problem_.keys, batch, key_head, next, keys_.data() + count * width_);
        decode(problem_.values, batch, key_head, next, values_.data() + count * width_);
        ++count;
      }
      for (std::int64_t own = 0; own < group_ && count > 0; ++own) {
        attend(queries_.data() + own * width_, count, softmaxes[own], out + own * width_);
      }
    }
    for (std::int64_t own = 0; own < group_; ++own) {
      if (softmaxes[own].total != 0) scale(out + own * width_, 1 / softmaxes[own].total);
    }
  }

 private:
  struct Softmax {
    float top = -kMaxFloat;
    float total = 0;
  };

  void decode(const CacheTensor& cache, std::int64_t batch, std::int64_t head, std::int64_t key,
              float* buffer) const {
    const HeadTensor& values = cache.values;
    const void* source = static_cast<const std::byte*>(values.data) +
                         values.offset(batch, head, key) * element_bytes(values.dtype);
    const float factor = cache.scales.data == nullptr ? 1 : *cache.scale(batch, head, key);
    kernels_.decode(source, values.dtype, width_, 0, factor, buffer);
  }

  void attend(const float* query, std::int64_t count, Softmax& softmax, float* sums) {
    float* weights = weights_.data();
    kernels_.dot_rows(keys_.data(), count, width_, query, weights);
    RowRange range{.high = softmax.top};
    kernels_.extend_bounds(weights, count, range);
    if (range.high > softmax.top) {
      const float decay = std::exp(softmax.top - range.high);
      softmax = {range.high, softmax.total * decay};
      scale(sums, decay);
    }
    kernels_.exponentiate(weights, count, softmax.top);
    float total = 0;
    for (std::int64_t key = 0; key < count; ++key) total += weights[key];
    softmax.total += total;
    kernels_.add_weighted_rows(values_.data(), count, width_, weights, sums);
  }

  void scale(float* sums, float factor) const {
    for (std::int64_t i = 0; i < width_; ++i) sums[i] *= factor;
  }

  const DecodeAttention& problem_;
  const Kernels& kernels_ = active_kernels();
  std::int64_t group_;
  std::int64_t width_;
  Scratch<float> queries_;
  Scratch<float> keys_;
  Scratch<float> values_;
  Scratch<float> weights_{kTileKeys};
};

}  // namespace

void run(const DecodeAttention& problem) {
  const TokenOutput& out = problem.out;
  const std::int64_t group_columns = out.columns / problem.key_heads;
  const Scratch<float> results(out.rows * out.columns);
  const DecodeAttention::Keys seen = problem.seen();
  const std::int64_t grain = elementwise_grain((seen.end - seen.first) * group_columns);
  parallel_for(out.rows * problem.key_heads, grain, [&](std::int64_t begin, std::int64_t end) {
    GroupAttention group(problem);
    for (std::int64_t unit = begin; unit < end; ++unit) {
      group.run(unit / problem.key_heads, unit % problem.key_heads,
                results.data() + unit * group_columns);
    }
  });
  Row row(out.columns);
  for (std::int64_t batch = 0; batch < out.rows; ++batch) {
    row.load(results.data() + batch * out.columns, DType::Float32);
    row.store(out, batch);
  }
}

}  // namespace narrowbit::cpu
