// A warp's 16 queries: their way in, and their log-sum-exp. Lane 4g + t serves rows g and g + 8.
#pragma once

#include "cuda/attention/sequences.cuh"
#include "cuda/format_dispatch.cuh"
#include "cuda/heads/rows.cuh"
#include "cuda/ptx/load.cuh"
#include "problems/head_quantization.hpp"

namespace narrowbit::cuda {

// A strip's codes are [channels / 16][64 queries][16 channels].
inline constexpr int kQueryColumnBytes = kStripQueries * kCellBytes;

__device__ inline int quad_lane() { return ptx::fresh_thread_index() % 4; }
// Counted within the block. `half` is 0 or 1.
__device__ inline int own_query(int half) {
  const unsigned thread = ptx::fresh_thread_index();
  return thread / kWarpSize * 16 + thread % kWarpSize / 4 + 8 * half;
}

template <class Combine>
__device__ float combine_quad(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return combine(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

__device__ inline float quad_sum(float value) {
  return combine_quad(value, [](float a, float b) { return a + b; });
}

// Null unless this lane is the one to write it. Blocks that share out channels differ in y.
__device__ inline float* own_log_sum_exp(const Attention& problem, const QueryBlock& block,
                                         int half) {
  if (problem.log_sum_exp == nullptr || quad_lane() != 0 || blockIdx.y != 0 ||
      own_query(half) >= block.queries)
    return nullptr;
  return problem.log_sum_exp + (block.batch * problem.query_heads + block.head) * problem.queries +
         block.first_query + own_query(half);
}

// A lane moves eight channels of every 32. `count` is how many channels the row has from the lane's
// first on. The slow ways are loops over local memory, so that they add little to the code.
template <class Format, int Runs>
__device__ void load_runs(Chunk<Format> (&chunks)[Runs], const typename Format::Storage* source,
                          const HeadTensor& tensor, int channels, int count) {
  if (moves_in_chunks(tensor, channels, sizeof *source)) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      chunks[run] = {};
      if (32 * run < count)
        chunks[run] =
            Chunk<Format>::load_once(reinterpret_cast<const Chunk<Format>*>(source + 32 * run));
    }
  } else {
    Chunk<Format> staged[Runs];
#pragma unroll 1
    for (int run = 0; run < Runs; ++run)
      staged[run] = gather_chunk<Format>(source + 32 * run * tensor.channel_stride,
                                         tensor.channel_stride, count - 32 * run);
#pragma unroll
    for (int run = 0; run < Runs; ++run) chunks[run] = staged[run];
  }
}

template <class Format, int Runs>
__device__ void store_runs(const Chunk<Format> (&chunks)[Runs], typename Format::Storage* target,
                           const HeadTensor& tensor, int channels, int count) {
  if (moves_in_chunks(tensor, channels, sizeof *target)) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      if (32 * run < count) *reinterpret_cast<Chunk<Format>*>(target + 32 * run) = chunks[run];
    }
  } else {
    Chunk<Format> staged[Runs];
#pragma unroll
    for (int run = 0; run < Runs; ++run) staged[run] = chunks[run];
#pragma unroll 1
    for (int run = 0; run < Runs; ++run)
      scatter_chunk(staged[run].words, target + 32 * run * tensor.channel_stride,
                    tensor.channel_stride, count - 32 * run);
  }
}

// A lane's share of a query: eight channels of every 32.
template <class Format, int HeadSize>
class QueryShare {
 public:
  __device__ QueryShare(const Attention& problem, const QueryBlock& block, int half) {
    using Storage = typename Format::Storage;
    const HeadTensor& query = problem.query;
    const Storage* source = static_cast<const Storage*>(query.data) +
                            query.offset(block.batch, block.head,
                                         block.first_query + own_query(half), first_channel(0));
    load_runs(chunks_, source, query, problem.channels,
              own_query(half) < block.queries ? problem.channels - first_channel(0) : 0);
  }

  // Writes the codes to the query's row of a strip, and returns their scale.
  __device__ float quantize(bool negate, char* row) const {
    float amax = 0;
    for_each_run([&](int, const float* values) {
#pragma unroll
      for (int c = 0; c < kChunkChannels; ++c) amax = ptx::max_keeping_nan(amax, fabsf(values[c]));
    });
    amax = combine_quad(amax, [](float a, float b) { return ptx::max_keeping_nan(a, b); });
    const Coding coding = channel_coding(0, amax, 0, Int8::kMax);
    const float factor = negate ? -coding.factor : coding.factor;
    for_each_run([&](int channel, float* values) {
#pragma unroll
      for (int c = 0; c < kChunkChannels; ++c) values[c] *= factor;
      *reinterpret_cast<uint2*>(row + channel / kCellBytes * kQueryColumnBytes +
                                channel % kCellBytes) = {ptx::pack_codes(Int8{}, values),
                                                         ptx::pack_codes(Int8{}, values + 4)};
    });
    return coding.scale;
  }

  // `vector` is aligned, and has zeros from `channels` to the next multiple of 32.
  __device__ float dot(const float* vector, int channels) const {
    float sum = 0;
    for_each_run([&](int channel, const float* values) {
      if (channel >= channels) return;
#pragma unroll
      for (int c = 0; c < kChunkChannels; ++c) sum = fmaf(values[c], vector[channel + c], sum);
    });
    return quad_sum(sum);
  }

 private:
  static constexpr int kRuns = HeadSize / 32;

  __device__ static int first_channel(int run) { return 32 * run + quad_lane() * kChunkChannels; }

  template <class Body>
  __device__ void for_each_run(Body body) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float values[kChunkChannels];
      chunks_[run].decode(values);
      body(first_channel(run), values);
    }
  }

  Chunk<Format> chunks_[kRuns];
};

// Fills this warp's rows of `strip`, and gives what turns their products into powers of two: a
// factor that is not negative. The log-sum-exp starts as what the keys' mean would have added.
template <int HeadSize>
__device__ void quantize_queries(const Attention& problem, const AttentionPlan& plan,
                                 const QueryBlock& block, char* strip, float (&scales)[2]) {
  with_format(problem.query.dtype, [&]<class Format>(Format) {
    const QueryShare<Format, HeadSize> shares[] = {{problem, block, 0}, {problem, block, 1}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      char* row = strip + own_query(half) % kStripQueries * kCellBytes;
      scales[half] = shares[half].quantize(problem.scale < 0, row) * fabsf(problem.scale) * kLog2E;
      if (problem.log_sum_exp == nullptr) continue;
      const float shift =
          shares[half].dot(plan.key_means + block.statistics, problem.channels) * problem.scale;
      if (float* target = own_log_sum_exp(problem, block, half)) *target = shift;
    }
  });
}

// What multiplies a row's weighted sum of values, whose weights add up to `total` at 2^`exponent`
// each. Also completes the log-sum-exp.
__device__ inline float finish_row(const Attention& problem, const AttentionPlan& plan,
                                   const QueryBlock& block, int half, float total, float exponent) {
  if (problem.is_packed() && plan.counters->has_bad_starts != 0) total = quiet_nan();
  if (float* target = own_log_sum_exp(problem, block, half))
    *target = total == 0 ? minus_infinity() : (log2f(total) + exponent) * kLn2 + *target;
  return total == 0 ? 0 : 1 / total;
}

}  // namespace narrowbit::cuda
