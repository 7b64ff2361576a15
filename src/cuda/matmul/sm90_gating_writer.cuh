// The persistent kernel's way out for a gated product, which writes half as much as the others.
#pragma once

#include "cuda/fused/activation.cuh"
#include "cuda/matmul/sm90_writers.cuh"

namespace narrowbit::cuda {

inline constexpr int kGatedRowBytes = kWarpgroupChannels / 2 * 2;

struct GatedTarget {
  CUtensorMap map;
  ActivationCurve curve;
  bool streamed;  // as it would push the tokens out of L2
};

// Stores activation(gate) * factor, with the bits of `activate`. The weight's halves are
// interleaved, so that a thread's two channels are a gate and its factor.
template <int Tokens>
class GatingWriter {
 public:
  using Target = GatedTarget;
  static constexpr bool kInterleaves = true;
  static_assert(2 * Tokens * kGatedRowBytes <= kSm90StagingBytes);

  __device__ GatingWriter(const Target& target, const Matmul&, char* staging, int warpgroup)
      : target_(target),
        buffer_(staging + warpgroup * kSm90StagingBytes / 2),
        warpgroup_(warpgroup) {}

  __device__ static void prefetch(const Target& target) { ptx::prefetch_map(target.map); }
  __device__ static void prefetch(const Target&, const Matmul&, TileOrigin) {}

  template <class Half, class Sums, class Terms>
  __device__ void write(const Sums& sums, const Terms& terms, TileOrigin origin) {
    const SumScaler<Tokens> scaler(terms);
    const int lane = threadIdx.x % kWarpSize;
    // Each lane addresses one of 32 tokens, and each warp has 16 bytes of them.
    char* own = buffer_ + lane * kGatedRowBytes + (threadIdx.x / kWarpSize % 4 ^ lane / 2 % 4) * 16;
    finish();
    ptx::sync_threads(1 + warpgroup_, kWarpgroupSize);
#pragma unroll
    for (int row = 0; row < Tokens; row += kWarpSize) {
      std::uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 gates =
            ptx::unpack_pair<Half>(scaler.template pair<Half>(sums, row / 8 + i, 0));
        const float2 factors =
            ptx::unpack_pair<Half>(scaler.template pair<Half>(sums, row / 8 + i, 1));
        pairs[i] = ptx::pack_pair<Half>(target_.curve(gates.x) * factors.x,
                                        target_.curve(gates.y) * factors.y);
      }
      ptx::store_transposed(own + row * kGatedRowBytes, pairs);
    }
    ptx::publish_to_tma();
    ptx::sync_threads(1 + warpgroup_, kWarpgroupSize);
    if (leads_warpgroup()) {
      ptx::store_tile(buffer_, target_.map, origin.token,
                      (origin.channel + warpgroup_ * kWarpgroupChannels) / 2, target_.streamed);
    }
    __syncwarp();
  }

  __device__ static void finish() { await_warpgroup_stores(); }

 private:
  const Target& target_;
  char* buffer_;
  int warpgroup_;
};

}  // namespace narrowbit::cuda
