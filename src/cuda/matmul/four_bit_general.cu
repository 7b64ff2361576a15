// The 4-bit product in fp32, for what the tensor-core kernels refuse: fp32 tokens, any K, and any
// strides or alignment.
#include "cuda/chunk.cuh"
#include "cuda/four_bit/runs.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/kernels.hpp"

namespace narrowbit::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kChannels = kGeneralTile;
constexpr int kTokens = kGeneralTile;

using Run = float[kRunLength];

// For a K that is a multiple of 8. All loads start before the first is waited for.
__device__ void load_whole_runs(const FourBitValues& values, const float* table,
                                const std::int64_t (&firsts)[kChannels], Run (&runs)[kChannels]) {
  std::uint32_t words[kChannels];
  float scales[kChannels];
#pragma unroll
  for (int i = 0; i < kChannels; ++i)
    words[i] = reinterpret_cast<const std::uint32_t*>(values.codes)[firsts[i] / kRunLength];
  const auto load_scales = [&](DType dtype) {
    __builtin_assume(values.scale_dtype == dtype);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) scales[i] = values.scale(firsts[i] >> values.block_shift);
  };
  switch (values.scale_dtype) {
    case DType::UInt8:
      load_scales(DType::UInt8);
      break;
    case DType::Float8E4M3:
      load_scales(DType::Float8E4M3);
      break;
    case DType::Float16:
      load_scales(DType::Float16);
      break;
    case DType::BFloat16:
      load_scales(DType::BFloat16);
      break;
    default:
      load_scales(DType::Float32);
  }
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    decode_run(words[i], values.high_first(), table,
               values.zero_point(firsts[i] >> values.block_shift), scales[i], runs[i]);
  }
}

// This and `load_tokens` give 0 past the end of a row.
__device__ void load_ragged_runs(const FourBitValues& values,
                                 const std::int64_t (&firsts)[kChannels], std::int64_t left,
                                 Run (&runs)[kChannels]) {
  // Rolled, to keep the kernel small; so the values shift through the registers.
#pragma unroll 1
  for (int i = 0; i < kRunLength; ++i) {
#pragma unroll
    for (int channel = 0; channel < kChannels; ++channel) {
      Run& run = runs[channel];
#pragma unroll
      for (int j = 1; j < kRunLength; ++j) run[j - 1] = run[j];
      run[kRunLength - 1] = i < left ? values.value(firsts[channel] + i) : 0;
    }
  }
}

template <class Format>
__device__ void load_tokens(const Matmul& problem, bool whole_runs, std::int64_t row,
                            std::int64_t column, Run& run) {
  const auto* first =
      static_cast<const typename Format::Storage*>(problem.a.data) + problem.a.offset(row, column);
  if (whole_runs) return Chunk<Format>(*reinterpret_cast<const Chunk<Format>*>(first)).decode(run);
#pragma unroll
  for (int i = 0; i < kRunLength; ++i)
    run[i] = column + i < problem.k ? Format::decode(first[i * problem.a.column_stride]) : 0;
}

template <class Format>
__global__ void __launch_bounds__(kThreads)
    general_matmul(const __grid_constant__ Matmul problem, bool whole_weight_runs,
                   bool whole_token_runs) {
  __shared__ float parts[kWarps][kTokens][kChannels];
  const float* table = share_table(problem.four_bit.table);
  await_previous_kernel();

  const std::int64_t token_tiles = ceil_div(problem.m, kTokens);
  for (std::int64_t tile = blockIdx.x; tile < token_tiles * ceil_div(problem.n, kChannels);
       tile += gridDim.x) {
    const TileOrigin origin{tile % token_tiles * kTokens, tile / token_tiles * kChannels};
    float sums[kTokens][kChannels] = {};
    for (std::int64_t column = threadIdx.x * kRunLength; column < problem.k;
         column += kThreads * kRunLength) {
      Run weights[kChannels] = {};
      std::int64_t firsts[kChannels];
#pragma unroll
      for (int i = 0; i < kChannels; ++i)
        firsts[i] = smaller(origin.channel + i, problem.n - 1) * problem.k + column;
      if (whole_weight_runs) {
        load_whole_runs(problem.four_bit, table, firsts, weights);
      } else {
        load_ragged_runs(problem.four_bit, firsts, problem.k - column, weights);
      }
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        if (origin.token + token >= problem.m) break;
        Run values;
        load_tokens<Format>(problem, whole_token_runs, origin.token + token, column, values);
#pragma unroll
        for (int i = 0; i < kRunLength * kChannels; ++i) {
          float& sum = sums[token][i % kChannels];
          sum = fmaf(values[i / kChannels], weights[i % kChannels][i / kChannels], sum);
        }
      }
    }

#pragma unroll
    for (int i = 0; i < kTokens * kChannels; ++i) {
      float sum = sums[i / kChannels][i % kChannels];
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(kWholeWarp, sum, distance);
      if (threadIdx.x % kWarpSize == 0)
        parts[threadIdx.x / kWarpSize][i / kChannels][i % kChannels] = sum;
    }
    __syncthreads();
    const int token = threadIdx.x / kChannels;
    const int channel = threadIdx.x % kChannels;
    const std::int64_t row = origin.token + token;
    const std::int64_t column = origin.channel + channel;
    if (token < kTokens && row < problem.m && column < problem.n) {
      float total = 0;
      for (const auto& part : parts) total += part[token][channel];
      store_float(problem.out.data, problem.out.dtype, problem.out.offset(row, column),
                  total + problem.bias_at(column));
    }
    __syncthreads();
  }
}

}  // namespace

void run_four_bit_general(const Matmul& problem, Queue queue) {
  const bool whole_runs = problem.k % kRunLength == 0;
  const dim3 grid(smaller(tile_count(problem, kChannels, kTokens), kMaxGrid));
  dispatch_float(problem.a.dtype, [&]<class Format>(Format) {
    launch<general_matmul<Format>>({grid, kThreads}, queue, problem,
                                   whole_runs && is_aligned(problem.four_bit.codes, 4),
                                   whole_runs && has_aligned_rows(problem.a));
  });
}

}  // namespace narrowbit::cuda
