// Hopper's matmul for many tokens, where the tensor cores are the limit. One block stays on each
// multiprocessor, so the next tile's loads overlap this tile's epilogue.
#include <stdexcept>

#include "cuda/matmul/kernels.hpp"
#include "cuda/matmul/sm90_gating_writer.cuh"
#include "cuda/matmul/sm90_writers.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kChannels = kPersistentChannels;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = 3 * kWarpgroupSize;

// A cluster's two blocks take neighbouring channel tiles. Clusters sweep a band of token tiles
// across all channels, so those that run together share both operands in L2.
template <int Tokens, class Body>
__device__ void for_each_tile(const Matmul& problem, const MatmulPlan& plan, Body body) {
  const unsigned token_tiles = ceil_div(problem.m, Tokens);
  const unsigned channel_pairs = ceil_div(problem.n, 2 * kChannels);
  const unsigned band_size = plan.band_tiles * channel_pairs;
  for (unsigned tile = blockIdx.x / 2; tile < token_tiles * channel_pairs; tile += gridDim.x / 2) {
    const unsigned band_start = tile / band_size * plan.band_tiles;
    const unsigned height = smaller<unsigned>(plan.band_tiles, token_tiles - band_start);
    const unsigned within = tile % band_size;
    body(within_tokens<Tokens>(problem, {(band_start + within % height) * Tokens,
                                         (within / height * 2 + blockIdx.x % 2) * kChannels}));
  }
}

template <class Operands, int Tokens, class Writer>
__global__ void __launch_bounds__(kThreads, 1)
    sm90_persistent_matmul(const __grid_constant__ OperandMaps maps,
                           const __grid_constant__ typename Writer::Target target,
                           const __grid_constant__ Matmul problem, const MatmulPlan plan) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& header = *reinterpret_cast<Header<kChannels, Tokens>*>(shared_memory);
  char* staging = shared_memory + kSm90HeaderBytes;
  Pipeline<Operands, kChannels, Tokens, true> ring(header, staging + kSm90StagingBytes,
                                                   plan.stages);
  const int blocks = ceil_div(problem.k, kStageDepth);
  const int warp = warp_index();

  if (threadIdx.x == 0) maps.prefetch(), Writer::prefetch(target), ring.init_barriers();
  touch_parameters(problem);
  ptx::sync_cluster();
  admit_next_kernel();
  await_previous_kernel();

  int terms_phase = 0;
  if (warp >= kConsumerWarps) {
    ptx::give_up_registers<40>();
    if (warp == kConsumerWarps) {
      for_each_tile<Tokens>(problem, plan, [&](TileOrigin origin) {
        for (int block = 0; block < blocks; ++block)
          ring.template fill<Writer::kInterleaves>(problem, maps, origin, block, blockIdx.x % 2);
      });
    } else if (warp == kConsumerWarps + 1) {
      for_each_tile<Tokens>(problem, plan, [&](TileOrigin origin) {
        header.terms_drained.wait(terms_phase ^= 1);
        header.terms.template load<Writer::kInterleaves>(problem, origin, threadIdx.x % kWarpSize,
                                                         kWarpSize);
        if (threadIdx.x % kWarpSize == 0) header.origin = origin;
        header.terms_filled.arrive();
        Writer::prefetch(target, problem, origin);
      });
    }
    ptx::meet_cluster();
  } else {
    ptx::take_registers<232>();
    Writer writer(target, problem, staging, warp / 4);
    // The tensor cores would wait for the divisions that find a tile's origin.
    for_each_tile<Tokens>(problem, plan, [&](TileOrigin) {
      typename Operands::Sum sums[Tokens / 2];
      if constexpr (!Operands::kOverwrites) {
#pragma unroll
        for (auto& sum : sums) sum = 0;
      }
      Operands::multiply(ring, warp / 4, blocks, plan, sums);
      header.terms_filled.wait(terms_phase);
      terms_phase ^= 1;
      const TileOrigin origin = header.origin;
      if (problem.out.dtype == DType::Float16) {
        writer.template write<Float16>(sums, header.terms, origin);
      } else {
        writer.template write<BFloat16>(sums, header.terms, origin);
      }
      header.terms_drained.arrive();
    });
    writer.finish();
    ptx::meet_cluster();  // the peer may still signal this block's barriers
  }
}

template <class Operands, template <int> class Writer, int Tokens, class Target>
bool launch_if_planned(const Matmul& problem, const MatmulPlan& plan, const Target& target,
                       Queue queue) {
  if constexpr (Operands::kStage.block_scales && Tokens > 128) {
    return false;  // a second set of sums would not fit in registers
  } else {
    if (plan.channels != kChannels || plan.tokens != Tokens) return false;
    const std::int64_t pairs = smaller<std::int64_t>(tile_count(problem, 2 * kChannels, Tokens),
                                                     hardware(queue.device).multiprocessors / 2);
    launch<sm90_persistent_matmul<Operands, Tokens, Writer<Tokens>>>(
        {dim3(2 * pairs), kThreads, shared_bytes(problem, plan), 2}, queue,
        OperandMaps(problem, plan, Writer<Tokens>::kInterleaves), target, problem, plan);
    return true;
  }
}

template <class Operands, template <int> class Writer, class Target>
void launch_planned(const Matmul& problem, const MatmulPlan& plan, const Target& target,
                    Queue queue) {
  const bool launched = launch_if_planned<Operands, Writer, 128>(problem, plan, target, queue) ||
                        launch_if_planned<Operands, Writer, 192>(problem, plan, target, queue) ||
                        launch_if_planned<Operands, Writer, 224>(problem, plan, target, queue) ||
                        launch_if_planned<Operands, Writer, 256>(problem, plan, target, queue);
  if (!launched) throw std::logic_error("no kernel for " + to_string(problem, plan));
}

template <template <int> class Writer, class Target>
void launch_on_codes(const Matmul& problem, const MatmulPlan& plan, const Target& target,
                     Queue queue) {
  if (problem.weight.dtype == DType::Int8) {
    launch_planned<Int8Product, Writer>(problem, plan, target, queue);
  } else {
    launch_planned<Fp8Product, Writer>(problem, plan, target, queue);
  }
}

}  // namespace

void run_sm90_persistent(const Matmul& problem, const MatmulPlan& plan, Queue queue) {
  const CUtensorMap map = swizzled_tile_map(problem.out, problem.m, problem.n, kStoreTokens);
  dispatch_product(problem, [&]<class Operands>(Operands) {
    launch_planned<Operands, TileWriter>(problem, plan, map, queue);
  });
}

void run_sm90_persistent(const AddedProduct& problem, const MatmulPlan& plan, Queue queue) {
  const AddedTerms terms{problem.addition.input, problem.addition.gate};
  launch_on_codes<AddingWriter>(problem.product, plan, terms, queue);
}

void run_sm90_persistent(const GatedProduct& problem, const MatmulPlan& plan, Queue queue) {
  const TokenOutput& out = problem.activation.out;
  const Matrix floats{out.scales == nullptr ? out.data : problem.product.out.data, out.rounding,
                      out.columns};
  const GatedTarget target{
      swizzled_tile_map(floats, out.rows, out.columns, plan.tokens, kGatedRowBytes),
      ActivationCurve(problem.activation), out.rows * out.columns * 2 > kSm90CacheBytes};
  launch_on_codes<GatingWriter>(problem.product, plan, target, queue);
}

}  // namespace narrowbit::cuda
