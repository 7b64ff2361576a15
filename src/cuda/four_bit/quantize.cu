// From floats to 4-bit codes and their scales, in one pass.
#include "cuda/chunk.cuh"
#include "cuda/four_bit/runs.cuh"
#include "cuda/teams.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRuns = 4;
// A warp's 32 runs make a segment. A thread block's 32 segments hold two of the largest blocks.
constexpr int kSegmentShift = 8;
constexpr int kSegments = kRuns * kThreads / kWarpSize;
constexpr int kTileValues = kSegments << kSegmentShift;
static_assert(kSegments == kWarpSize);

// Values past the end read as 0.
template <class Format>
__device__ Chunk<Format> load_ragged(const typename Format::Storage* input, std::int64_t first,
                                     std::int64_t count) {
  typename Format::Storage values[kRunLength];
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) values[i] = first + i < count ? input[first + i] : 0;
  Chunk<Format> chunk;
  std::memcpy(&chunk, values, sizeof chunk);
  return chunk;
}

// Replaces the largest magnitude of each run with that of its block.
__device__ void spread_over_blocks(std::uint32_t (&amax)[kRuns], int block_shift) {
  const int lanes = smaller(1 << block_shift, 1 << kSegmentShift) / kRunLength;
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (std::uint32_t& bits : amax)
      bits = larger(bits, __shfl_xor_sync(kWholeWarp, bits, distance));
  }
  if (block_shift <= kSegmentShift) return;

  __shared__ std::uint32_t segments[kSegments];
  const auto segment = [](int run) { return (run * kThreads + threadIdx.x) / kWarpSize; };
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (threadIdx.x % kWarpSize == 0) segments[segment(run)] = amax[run];
  }
  __syncthreads();
  const std::uint32_t bits =
      LaneTeam(block_shift - kSegmentShift).max(segments[threadIdx.x % kWarpSize]);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) amax[run] = __shfl_sync(kWholeWarp, bits, segment(run));
}

template <class Format, class Code>
__global__ void __launch_bounds__(kThreads)
    quantize_four_bit(const __grid_constant__ FourBitQuantization problem, bool aligned) {
  admit_next_kernel();
  const float* thresholds = share_table(problem.thresholds);
  await_previous_kernel();

  const std::int64_t tile = std::int64_t{blockIdx.x} * kTileValues;
  const bool whole = aligned && tile + kTileValues <= problem.count;
  const auto offset = [](int run) -> int { return (run * kThreads + threadIdx.x) * kRunLength; };
  const auto* input = static_cast<const typename Format::Storage*>(problem.input);
  Chunk<Format> chunks[kRuns];
  if (whole) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      chunks[run] = Chunk<Format>::load_once(
          reinterpret_cast<const Chunk<Format>*>(input + tile + offset(run)));
    }
  } else {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      chunks[run] = load_ragged<Format>(input, tile + offset(run), problem.count);
  }

  float values[kRuns][kRunLength];
  std::uint32_t amax[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    chunks[run].decode(values[run]);
    float largest = 0;
#pragma unroll
    for (const float value : values[run]) largest = ptx::max_keeping_nan(largest, fabsf(value));
    amax[run] = bits_of(largest);
  }
  spread_over_blocks(amax, problem.block_shift);

#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const std::int64_t first = tile + offset(run);
    const float scale = Code::scale(float_from_bits(amax[run]), problem.scale_dtype);
    if (offset(run) % (1 << problem.block_shift) == 0 && first < problem.count)
      store_float(problem.scales, problem.scale_dtype, first >> problem.block_shift, scale);

    const float operand = Code::operand(scale);
    std::uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i)
      word += Code::encode(values[run][i], operand, thresholds) << 4 * (i ^ Code::kHighFirst);
    std::uint8_t* bytes = problem.codes + first / 2;
    if (whole) {
      *reinterpret_cast<std::uint32_t*>(bytes) = word;
    } else {
      for (int i = 0; i < 4 && first + 2 * i < problem.count; ++i) bytes[i] = word >> 8 * i;
    }
  }
}

}  // namespace

void run(const FourBitQuantization& problem, Queue queue) {
  const dim3 grid(ceil_div(problem.count, kTileValues));
  const bool aligned = is_aligned(problem.input, 16) && is_aligned(problem.codes, 4);
  dispatch_float(problem.input_dtype, [&]<class Format>(Format) {
    dispatch_four_bit(problem.format, [&]<class Code>(Code) {
      launch<quantize_four_bit<Format, Code>>({grid, kThreads}, queue, problem, aligned);
    });
  });
}

}  // namespace narrowbit::cuda
