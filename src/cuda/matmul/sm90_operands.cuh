// The main loop of a consumer warpgroup for each pair of 8-bit formats. `multiply` drains `blocks`
// stages (at least one) into `sums`, the warpgroup's 64 channels by the tile's tokens. They must
// start at 0 unless the product `kOverwrites` them.
#pragma once

#include <cstdint>

#include "cuda/matmul/sm90_decoding_loop.cuh"
#include "cuda/matmul/sm90_pipeline.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/sm90_wgmma.cuh"

namespace narrowbit::cuda {

template <class Ring>
__device__ const char* warpgroup_weights(const Ring& ring, int warpgroup) {
  return ring.weights() + warpgroup * kWarpgroupChannels * kSwizzleBytes;
}

// Starts the MMAs of one stage of 8-bit operands.
template <class Code, class Ring, class Sums>
__device__ void start_stage(Ring& ring, int warpgroup, Sums& sums, bool accumulate) {
  const auto weights = ptx::SharedTile::swizzled(warpgroup_weights(ring, warpgroup));
  const auto tokens = ptx::SharedTile::swizzled(ring.tokens());
  ring.await_filled();
  ptx::begin_wgmmas();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    ptx::wgmma(Code{}, sums, weights.step(step), tokens.step(step), accumulate || step > 0);
  }
  ptx::commit_wgmmas();
}

// Keeps one stage's MMAs in flight while the next are issued.
template <class Code, class Ring, class Sums>
__device__ void multiply_codes(Ring& ring, int warpgroup, int blocks, Sums& sums, bool accumulate) {
  ptx::pin(sums);
  start_stage<Code>(ring, warpgroup, sums, accumulate);
  int running = ring.advance();
#pragma unroll 1
  for (int block = 1; block < blocks; ++block) {
    start_stage<Code>(ring, warpgroup, sums, true);
    ptx::await_wgmmas<1>();
    ring.release(running);
    running = ring.advance();
  }
  ptx::await_wgmmas<0>();
  ptx::pin(sums);
  ring.release(running);
}

struct Int8Product {
  using Sum = std::int32_t;
  static constexpr StageShape kStage = eight_bit_stage(1, false);
  static constexpr bool kOverwrites = true;

  template <class Ring, int Count>
  __device__ static void multiply(Ring& ring, int warpgroup, int blocks, const MatmulPlan&,
                                  Sum (&sums)[Count]) {
    multiply_codes<Int8>(ring, warpgroup, blocks, sums, false);
  }
};

// The fp8 tensor cores keep some 14 bits of a sum and truncate, so a large sum drifts. Every few
// stages its leading bits move to a bf16 total, and only the exact remainder stays behind. That
// loses nothing, in half the registers of an fp32 total, which the widest tile could not spare.
struct Fp8Product {
  using Sum = float;
  static constexpr StageShape kStage = eight_bit_stage(1, false);
  static constexpr bool kOverwrites = true;

  template <class Ring, int Count>
  __device__ static void multiply(Ring& ring, int warpgroup, int blocks, const MatmulPlan& plan,
                                  Sum (&sums)[Count]) {
    // Returns whether blocks are left. One block alone is not worth a promotion.
    const auto multiply_run = [&](int run, bool accumulate) {
      if (blocks <= run + 1) run = blocks;
      multiply_codes<Fp8>(ring, warpgroup, run, sums, accumulate);
      return (blocks -= run) > 0;
    };
    // The warpgroups are two stages apart, so the tensor cores always have one to serve.
    if (!multiply_run(larger(plan.promotion_blocks + 1 - 2 * warpgroup, 1), false)) return;
    std::uint32_t totals[Count / 2];
#pragma unroll
    for (int i = 0; i < Count; i += 2) start_total(totals[i / 2], sums[i], sums[i + 1]);
    while (multiply_run(plan.promotion_blocks, true)) {
#pragma unroll
      for (int i = 0; i < Count; i += 2) promote(totals[i / 2], sums[i], sums[i + 1]);
    }
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const float2 total = ptx::unpack_pair<BFloat16>(totals[i / 2]);
      sums[i] += total.x, sums[i + 1] += total.y;
    }
  }

  // Each is one block of PTX, or the compiler keeps a total in two registers and spills.
  __device__ static void start_total(std::uint32_t& totals, float& low, float& high) {
    asm volatile(
        "{ .reg .b32 part;\n"
        "cvt.rn.bf16x2.f32 %0, %2, %1;\n"
        "shl.b32 part, %0, 16;        sub.rn.f32 %1, %1, part;\n"
        "and.b32 part, %0, 0xFFFF0000; sub.rn.f32 %2, %2, part; }"
        : "=r"(totals), "+f"(low), "+f"(high));
  }

  __device__ static void promote(std::uint32_t& totals, float& low, float& high) {
    asm volatile(
        "{ .reg .b32 part;\n"
        "shl.b32 part, %0, 16;        add.rn.f32 %1, %1, part;\n"
        "and.b32 part, %0, 0xFFFF0000; add.rn.f32 %2, %2, part;\n"
        "cvt.rn.bf16x2.f32 %0, %2, %1;\n"
        "shl.b32 part, %0, 16;        sub.rn.f32 %1, %1, part;\n"
        "and.b32 part, %0, 0xFFFF0000; sub.rn.f32 %2, %2, part; }"
        : "+r"(totals), "+f"(low), "+f"(high));
  }
};

// Each stage's product is scaled into an fp32 total.
struct Fp8BlockProduct {
  using Sum = float;
  static constexpr StageShape kStage = eight_bit_stage(1, true);
  static constexpr bool kOverwrites = false;

  template <class Ring, int Count>
  __device__ static void multiply(Ring& ring, int warpgroup, int blocks, const MatmulPlan&,
                                  Sum (&sums)[Count]) {
    const int lane = threadIdx.x % kWarpSize;
    const int channel = threadIdx.x / kWarpSize * 16 + lane / 4;
    float partial[Count] = {};
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      ptx::pin(partial);
      start_stage<Fp8>(ring, warpgroup, partial, false);
      const float channel_scales[] = {ring.channel_scales()[channel],
                                      ring.channel_scales()[channel + 8]};
      float2 token_scales[Count / 4];
#pragma unroll
      for (int j = 0; j < Count / 4; ++j) {
        token_scales[j] = reinterpret_cast<const float2*>(ring.token_scales())[4 * j + lane % 4];
      }
      ptx::await_wgmmas<0>();
      ptx::pin(partial);
      ring.release(ring.advance());
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const float token_scale = i % 2 == 0 ? token_scales[i / 4].x : token_scales[i / 4].y;
        sums[i] = scale_sum(partial[i], token_scale, channel_scales[i / 2 % 2], sums[i]);
      }
    }
  }
};

template <class Half, class Code>
struct WeightOnlyProduct {
  using Sum = float;
  static constexpr StageShape kStage = eight_bit_stage(2, false);
  static constexpr bool kOverwrites = false;

  // Of the 16 codes of `step`, the MMA wants numbers 2t, 2t + 1, 2t + 8 and 2t + 9 in lane t of 4.
  __device__ static std::uint32_t read_codes(const char* weights, int row, int step) {
    const int t = threadIdx.x % 4;
    const auto* words = reinterpret_cast<const std::uint32_t*>(weights + row * kSwizzleBytes +
                                                               (step ^ (row % 8)) * 16);
    return __byte_perm(words[t / 2], words[t / 2 + 2], t % 2 == 0 ? 0x5410 : 0x7632);
  }

  template <class Ring, int Count>
  __device__ static void multiply(Ring& ring, int /*warpgroup*/, int blocks, const MatmulPlan&,
                                  Sum (&sums)[Count]) {
    const int row = threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
    const auto decode = [&](int /*block*/, int half, HalfStage& weights) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        ptx::decode_fragment<Code, Half>(read_codes(ring.weights(), row, 4 * half + step),
                                         read_codes(ring.weights(), row + 8, 4 * half + step),
                                         weights[step]);
      }
    };
    multiply_decoded<Half>(
        ring, blocks, sums, [](int /*block*/) {}, decode);
  }
};

template <class Body>
void dispatch_product(const Matmul& problem, Body body) {
  const bool int8 = problem.weight.dtype == DType::Int8;
  if (problem.a.dtype == DType::Float16) {
    int8 ? body(WeightOnlyProduct<Float16, Int8>{}) : body(WeightOnlyProduct<Float16, Fp8>{});
  } else if (problem.a.dtype == DType::BFloat16) {
    int8 ? body(WeightOnlyProduct<BFloat16, Int8>{}) : body(WeightOnlyProduct<BFloat16, Fp8>{});
  } else if (int8) {
    body(Int8Product{});
  } else {
    problem.scales_vary_along_k() ? body(Fp8BlockProduct{}) : body(Fp8Product{});
  }
}

}  // namespace narrowbit::cuda
