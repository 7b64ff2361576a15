// The matmul for every GPU and every layout: a cp.async pipeline that feeds mma.sync.
#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/kernels.hpp"
#include "cuda/matmul/sm80_operands.cuh"
#include "cuda/matmul/sm80_slab.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kThreads = kSm80Threads;
constexpr int kWarpDepth = 64;
constexpr int kRingBytes = 80 * 1024;  // two blocks fit on an A100, and one on sm_86 or sm_89

// Eight warps, spread over channels, tokens and K.
template <int ChannelWarps, int TokenWarps, int ChannelFragments, int TokenFragments>
struct Tiling {
  static constexpr int kChannelWarps = ChannelWarps;
  static constexpr int kTokenWarps = TokenWarps;
  static constexpr int kDepthWarps = kThreads / kWarpSize / ChannelWarps / TokenWarps;
  static constexpr int kChannelFragments = ChannelFragments;
  static constexpr int kTokenFragments = TokenFragments;
  static constexpr int kChannels = ChannelWarps * ChannelFragments * 16;
  static constexpr int kTokens = TokenWarps * TokenFragments * 8;
  static constexpr int kDepth = kDepthWarps * kWarpDepth;
};
using FewTokens = Tiling<2, 1, 1, 2>;   // narrow tiles fill the GPU even when N is small
using ManyTokens = Tiling<4, 2, 2, 8>;  // a decoded weight serves eight MMAs

template <class Operands, class Tiles>
struct Shared {
  struct Stage {
    Slab<Tiles::kChannels, Tiles::kDepth, 1> weights;
    Slab<Tiles::kTokens, Tiles::kDepth, Operands::kTokenBytes> tokens;
  };
  static constexpr int kStages = clamped<int>(kRingBytes / sizeof(Stage), 2, 4);

  EpilogueTerms<Tiles::kChannels, Tiles::kTokens> terms;
  union {
    Stage stages[kStages];
    SumTile<typename Operands::Sum, Tiles::kChannels, Tiles::kTokens> parts[Tiles::kDepthWarps];
  };
};

template <class Operands, class Tiles>
struct WarpTile {
  using Sum = typename Operands::Sum;

  int warp = threadIdx.x / kWarpSize;
  int channel = warp % Tiles::kChannelWarps * Tiles::kChannelFragments * 16;
  int token = warp / Tiles::kChannelWarps % Tiles::kTokenWarps * Tiles::kTokenFragments * 8;
  int depth_warp = warp / (Tiles::kChannelWarps * Tiles::kTokenWarps);
  Sum sums[Tiles::kChannelFragments][Tiles::kTokenFragments][4] = {};

  // Calls add(i, j, weights, tokens) for each pair of fragments.
  template <class Stage, class Add>
  __device__ void for_each_fragment(const Stage& stage, Add add) {
    const int lane_row = threadIdx.x % kWarpSize / 4;
    typename Operands::Weights weights[Tiles::kChannelFragments];
#pragma unroll
    for (int i = 0; i < Tiles::kChannelFragments; ++i) {
      const int row = channel + 16 * i + lane_row;
      weights[i] = Operands::weights(stage.weights.read(row, depth_warp),
                                     stage.weights.read(row + 8, depth_warp));
    }
#pragma unroll
    for (int j = 0; j < Tiles::kTokenFragments; ++j) {
      const auto tokens = Operands::tokens(stage.tokens.read(token + 8 * j + lane_row, depth_warp));
#pragma unroll
      for (int i = 0; i < Tiles::kChannelFragments; ++i) add(i, j, weights[i], tokens);
    }
  }

  template <class Stage>
  __device__ void accumulate(const Stage& stage) {
    for_each_fragment(stage, [&](int i, int j, const auto& weights, const auto& tokens) {
      Operands::multiply(sums[i][j], weights, tokens);
    });
  }

  template <class Stage>
  __device__ void accumulate_scaled(const Stage& stage, const Matmul& problem, TileOrigin origin,
                                    std::int64_t first_column) {
    const std::int64_t column = first_column + depth_warp * kWarpDepth;
    if (column >= problem.k) return;
    const std::int64_t block = column >> kBlockShift;
    const int lane = threadIdx.x % kWarpSize;
    float channel_scales[2 * Tiles::kChannelFragments];
    float token_scales[2 * Tiles::kTokenFragments];
#pragma unroll
    for (int i = 0; i < 2 * Tiles::kChannelFragments; ++i) {
      const std::int64_t row = origin.channel + channel + 8 * i + lane / 4;
      channel_scales[i] = problem.weight_scales.at(smaller(row, problem.n - 1), block);
    }
#pragma unroll
    for (int j = 0; j < 2 * Tiles::kTokenFragments; ++j) {
      const std::int64_t row = origin.token + token + j / 2 * 8 + lane % 4 * 2 + j % 2;
      token_scales[j] = problem.a_scales.at(smaller(row, problem.m - 1), block);
    }
    for_each_fragment(stage, [&](int i, int j, const auto& weights, const auto& tokens) {
      Sum partial[4] = {};
      Operands::multiply(partial, weights, tokens);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        sums[i][j][e] = scale_sum(partial[e], token_scales[2 * j + e % 2],
                                  channel_scales[2 * i + e / 2], sums[i][j][e]);
      }
    });
  }
};

// A second block on the multiprocessor multiplies while the first waits at its barrier.
template <class Operands, class Tiles, bool BlockScales>
__global__ void __launch_bounds__(kThreads, BlockScales ? 1 : 2)
    sm80_matmul(const __grid_constant__ Matmul problem, const RowGroups groups,
                bool weights_aligned, bool tokens_aligned) {
  using Memory = Shared<Operands, Tiles>;
  extern __shared__ __align__(16) char shared_memory[];
  auto& shared = *reinterpret_cast<Memory*>(shared_memory);
  const auto find_place = [&] {
    if (groups.tiles != nullptr) return grouped_place(groups, blockIdx.x, Tiles::kChannels);
    return plain_place(problem, tile_origin(problem, blockIdx.x, Tiles::kChannels, Tiles::kTokens),
                       Tiles::kTokens);
  };
  await_previous_kernel();
  if (find_place().tokens == 0) return;
  const TileOrigin origin = find_place().origin;

  shared.terms.load(problem, origin, threadIdx.x, kThreads);

  // The loop starts early by the ring's depth, only loading until the first stage is due.
  WarpTile<Operands, Tiles> tile;
  const std::int64_t steps = ceil_div(problem.k, Tiles::kDepth);
  typename decltype(Memory::Stage::weights)::Loader weights(problem.weight, origin.channel,
                                                            problem.n);
  typename decltype(Memory::Stage::tokens)::Loader tokens(problem.a, origin.token, problem.m);
  int filling = 0;
  for (std::int64_t step = 1 - Memory::kStages; step < steps; ++step) {
    ptx::await_copies<Memory::kStages - 2>();
    __syncthreads();
    if (const std::int64_t left = problem.k - (step + Memory::kStages - 1) * Tiles::kDepth;
        left > 0) {
      weights.load_next(shared.stages[filling].weights, problem.weight, weights_aligned, left);
      tokens.load_next(shared.stages[filling].tokens, problem.a, tokens_aligned, left);
    }
    ptx::commit_copies();
    filling = filling + 1 == Memory::kStages ? 0 : filling + 1;  // which is also the oldest
    if (step < 0) continue;
    if constexpr (BlockScales) {
      tile.accumulate_scaled(shared.stages[filling], problem, origin, step * Tiles::kDepth);
    } else {
      tile.accumulate(shared.stages[filling]);
    }
  }

  __syncthreads();
#pragma unroll
  for (int i = 0; i < Tiles::kChannelFragments; ++i) {
#pragma unroll
    for (int j = 0; j < Tiles::kTokenFragments; ++j) {
      shared.parts[tile.depth_warp].store(tile.channel + 16 * i, tile.token + 8 * j,
                                          tile.sums[i][j]);
    }
  }
  __syncthreads();
  write_tile(problem, find_place(), shared.terms, threadIdx.x, kThreads, [&](int token, int quad) {
    auto total = shared.parts[0].quads[token][quad];
#pragma unroll
    for (int part = 1; part < Tiles::kDepthWarps; ++part)
      total.add(shared.parts[part].quads[token][quad]);
    return total;
  });
}

template <class Operands, class Tiles, bool BlockScales>
void launch_tiles(const Matmul& problem, Queue queue, const RowGroups& groups) {
  const dim3 grid(checked_grid(tile_count(problem, Tiles::kChannels, Tiles::kTokens, groups)));
  launch<sm80_matmul<Operands, Tiles, BlockScales>>(
      {grid, kThreads, sizeof(Shared<Operands, Tiles>)}, queue, problem, groups,
      has_aligned_rows(problem.weight), has_aligned_rows(problem.a));
}

template <class Operands, bool BlockScales = false>
void launch_operands(const Matmul& problem, const MatmulPlan& plan, Queue queue,
                     const RowGroups& groups) {
  if constexpr (!BlockScales && std::is_same_v<typename Operands::Sum, float>) {
    if (problem.scales_vary_along_k())
      return launch_operands<Operands, true>(problem, plan, queue, groups);
  }
  if (plan.tokens == FewTokens::kTokens) {
    launch_tiles<Operands, FewTokens, BlockScales>(problem, queue, groups);
  } else {
    launch_tiles<Operands, ManyTokens, BlockScales>(problem, queue, groups);
  }
}

}  // namespace

void run_sm80(const Matmul& problem, const MatmulPlan& plan, Queue queue, const RowGroups& groups) {
  const bool int8 = problem.weight.dtype == DType::Int8;
  if (!problem.is_weight_only()) {
    return int8 ? launch_operands<Int8Operands>(problem, plan, queue, groups)
                : launch_operands<DecodedOperands<Fp8, Fp8>>(problem, plan, queue, groups);
  }
  dispatch_float(problem.a.dtype, [&]<class Token>(Token) {
    int8 ? launch_operands<DecodedOperands<Token, Int8>>(problem, plan, queue, groups)
         : launch_operands<DecodedOperands<Token, Fp8>>(problem, plan, queue, groups);
  });
}

}  // namespace narrowbit::cuda
