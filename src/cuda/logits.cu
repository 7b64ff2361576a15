// Compares two models' logits, reading each from memory once. A block takes a row.
#include <cstring>

#include "cuda/format_dispatch.cuh"
#include "cuda/launch.cuh"
#include "problems/logit_sums.hpp"

namespace narrowbit::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBatch = 8;  // loads of each model that a thread has in flight

// Columns past the end read as -inf, which weighs nothing.
__device__ void load_batch(const Matrix& logits, std::int64_t row, std::int64_t first,
                           std::int64_t columns, float (&values)[kBatch]) {
  with_format(logits.dtype, [&]<class Format>(Format) {
    const auto* data = static_cast<const typename Format::Storage*>(logits.data);
    typename Format::Storage stored[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      stored[i] = data[logits.offset(row, smaller(first + i * kThreads, columns - 1))];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      values[i] = first + i * kThreads < columns ? Format::decode(stored[i]) : minus_infinity();
  });
}

struct Largest {
  float value;
  std::int64_t column;
};

__device__ Largest largest(const float (&values)[kBatch], std::int64_t first) {
  Largest best{values[0], first};
#pragma unroll
  for (int i = 1; i < kBatch; ++i) {
    if (values[i] > best.value) best = {values[i], first + i * kThreads};
  }
  return best;
}

// Lane 0 gets the result.
__device__ void merge_across_warp(LogitSums& sums) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    std::uint64_t words[sizeof sums / 8];
    std::memcpy(words, &sums, sizeof sums);
#pragma unroll
    for (std::uint64_t& word : words) word = __shfl_xor_sync(kWholeWarp, word, distance);
    LogitSums other;
    std::memcpy(&other, words, sizeof other);
    sums.merge(other);
  }
}

__global__ void __launch_bounds__(kThreads) compare_logits(const LogitComparison problem) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ std::uint64_t warp_sums[kWarps][sizeof(LogitSums) / 8];
  await_previous_kernel();
  const std::int64_t row = blockIdx.x;
  LogitSums sums;
  for (std::int64_t first = threadIdx.x; first < problem.columns; first += kThreads * kBatch) {
    float reference[kBatch];
    float candidate[kBatch];
    load_batch(problem.reference, row, first, problem.columns, reference);
    load_batch(problem.candidate, row, first, problem.columns, candidate);
    const Largest expected = largest(reference, first);
    const Largest found = largest(candidate, first);
    sums.raise_reference(expected.value, expected.column);
    sums.candidate.raise(found.value, found.column);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sums.add(reference[i], candidate[i]);
  }
  merge_across_warp(sums);
  if (threadIdx.x % kWarpSize == 0)
    std::memcpy(warp_sums[threadIdx.x / kWarpSize], &sums, sizeof sums);
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  sums = {};
  if (threadIdx.x < kWarps) std::memcpy(&sums, warp_sums[threadIdx.x], sizeof sums);
  merge_across_warp(sums);
  if (threadIdx.x == 0) sums.write(problem, row);
}

}  // namespace

void run(const LogitComparison& problem, Queue queue) {
  launch<compare_logits>({checked_grid(problem.rows), kThreads}, queue, problem);
}

}  // namespace narrowbit::cuda
