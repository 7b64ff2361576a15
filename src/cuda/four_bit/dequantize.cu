// From 4-bit codes to floats, with nested scales decoded on the way.
#include "cuda/chunk.cuh"
#include "cuda/four_bit/runs.cuh"
#include "cuda/launch.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kThreads = 256;
// A warp takes 32 blocks of 32, so that each lane decodes one scale; or two of NVFP4.
constexpr int kRuns = 4;
constexpr int kLaneValues = kRuns * kRunLength;
constexpr int kWarpValues = kWarpSize * kLaneValues;

template <class Format, bool HalfBlocks>
__global__ void __launch_bounds__(kThreads)
    dequantize_four_bit(const __grid_constant__ FourBitDequantization problem, bool aligned) {
  const FourBitValues& values = problem.values;
  admit_next_kernel();
  const float* table = share_table(values.table);
  await_previous_kernel();

  const int lane = threadIdx.x % kWarpSize;
  const std::int64_t first =
      (std::int64_t{blockIdx.x} * kThreads + threadIdx.x - lane) * kLaneValues;
  auto* out = static_cast<typename Format::Storage*>(problem.out);
  if (!aligned || first + kWarpValues > problem.count) {
    const std::int64_t end = smaller(first + kWarpValues, problem.count);
    for (std::int64_t i = first + lane; i < end; i += kWarpSize)
      out[i] = Format::encode(values.value(i));
    return;
  }

  const auto* source = reinterpret_cast<const std::uint32_t*>(values.codes + first / 2) + lane;
  std::uint32_t words[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) words[run] = __ldcs(source + run * kWarpSize);
  const std::int64_t block = (first + lane * kLaneValues) >> values.block_shift;
  const float scale = values.scale(block);
  const float second_scale = HalfBlocks ? values.scale(block + 1) : 0;
  const float zero_point = values.zero_point(block);

  auto* target = reinterpret_cast<Chunk<Format>*>(out + first) + lane;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int holder = (run * kWarpSize + lane) / kRuns;
    float own_scale = __shfl_sync(kWholeWarp, scale, holder);
    if constexpr (HalfBlocks) {
      const float second = __shfl_sync(kWholeWarp, second_scale, holder);
      if (lane % kRuns >= kRuns / 2) own_scale = second;
    }
    float decoded[kRunLength];
    decode_run(words[run], values.high_first(), table, __shfl_sync(kWholeWarp, zero_point, holder),
               own_scale, decoded);
    target[run * kWarpSize] = Chunk<Format>::encode(decoded);
  }
}

}  // namespace

void run(const FourBitDequantization& problem, Queue queue) {
  const dim3 grid(ceil_div(problem.count, kThreads * kLaneValues));
  const bool aligned = is_aligned(problem.values.codes, 4) && is_aligned(problem.out, 16);
  dispatch_float(problem.out_dtype, [&]<class Format>(Format) {
    if (problem.values.format == FourBitFormat::Nvfp4) {
      launch<dequantize_four_bit<Format, true>>({grid, kThreads}, queue, problem, aligned);
    } else {
      launch<dequantize_four_bit<Format, false>>({grid, kThreads}, queue, problem, aligned);
    }
  });
}

}  // namespace narrowbit::cuda
