// Double quantization: the scales of 4-bit blocks become bytes around their mean.
#include "cuda/launch.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLaneScales = kNestedBlockSize / kWarpSize;
static_assert(kThreads == kNestedCodes && kThreads == ScaleNesting::kPartialSums);

// In a fixed order, so that every block gets the same mean. For one use in a kernel.
__device__ double sum_over_block(double value) {
  __shared__ double warp_sums[kWarps];
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  double total = 0;
  for (const double sum : warp_sums) total += sum;
  return total;
}

__global__ void __launch_bounds__(kThreads) sum_scales(const ScaleNesting problem) {
  admit_next_kernel();
  await_previous_kernel();
  double sum = 0;
#pragma unroll 8
  for (std::int64_t i = blockIdx.x * kThreads + threadIdx.x; i < problem.count;
       i += ScaleNesting::kPartialSums * kThreads) {
    const float scale = problem.scales[i];
    sum += is_finite(scale) ? scale : 0.0F;
  }
  sum = sum_over_block(sum);
  if (threadIdx.x == 0) problem.partial_sums[blockIdx.x] = sum;
}

// A warp for each run of kNestedBlockSize scales.
__global__ void __launch_bounds__(kThreads) encode_scales(const ScaleNesting problem) {
  __shared__ float table[kNestedCodes];
  admit_next_kernel();
  await_previous_kernel();
  const std::int64_t group = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const std::int64_t first = group * kNestedBlockSize + threadIdx.x % kWarpSize;
  float centred[kLaneScales];
#pragma unroll
  for (int i = 0; i < kLaneScales; ++i)
    centred[i] = problem.scales[smaller(first + i * kWarpSize, problem.count - 1)];
  table[threadIdx.x] = problem.table[threadIdx.x];
  const auto offset = static_cast<float>(sum_over_block(problem.partial_sums[threadIdx.x]) /
                                         static_cast<double>(problem.count));
  if (first == 0) *problem.offset = offset;

  std::uint32_t bits = 0;
#pragma unroll
  for (float& value : centred) bits = larger(bits, magnitude_bits(value -= offset));
  const float amax = float_from_bits(__reduce_max_sync(kWholeWarp, bits));
  if (threadIdx.x % kWarpSize == 0 && first < problem.count) problem.nested_scales[group] = amax;
  const float reciprocal = reciprocal_or_zero(amax);
#pragma unroll
  for (int i = 0; i < kLaneScales; ++i) {
    const std::uint8_t code = encode_nested(centred[i] * reciprocal, table);
    if (first + i * kWarpSize < problem.count) problem.codes[first + i * kWarpSize] = code;
  }
}

__global__ void fill_table(const __grid_constant__ TableFill problem) {
  admit_next_kernel();
  await_previous_kernel();
  problem.out[threadIdx.x] = problem.values.at[threadIdx.x];
}

}  // namespace

void run(const ScaleNesting& problem, Queue queue) {
  launch<sum_scales>({ScaleNesting::kPartialSums, kThreads}, queue, problem);
  const dim3 grid(ceil_div(problem.count, kWarps * kNestedBlockSize));
  launch<encode_scales>({grid, kThreads}, queue, problem);
}

void run(const TableFill& problem, Queue queue) {
  launch<fill_table>({1, problem.count}, queue, problem);
}

}  // namespace narrowbit::cuda
