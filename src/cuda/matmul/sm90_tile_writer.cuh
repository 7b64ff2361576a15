// A warpgroup's way out of the persistent kernel: scale, round, transpose into shared memory, and
// store with TMA.
#pragma once

#include <cstdint>

#include "cuda/matmul/sm90_pipeline.cuh"

namespace narrowbit::cuda {

inline constexpr int kStoreTokens = 64;  // of one TMA store

// A multiprocessor writes some 32 bytes a cycle, so waiting for a whole tile to leave would idle
// the tensor cores for 7% of the time at K = 4096. What the buffer cannot take is held in registers
// instead, and written when the next tile is under way.
template <int Tokens>
class TileWriter {
  static constexpr int kRowBytes = kWarpgroupChannels * 2;
  static constexpr int kBufferTokens = kSm90StagingBytes / 2 / kRowBytes;
  static constexpr int kHeldTokens = Tokens - kBufferTokens;
  static_assert(kHeldTokens >= 0 && kHeldTokens <= kBufferTokens);

 public:
  static constexpr bool kHoldsBack = kHeldTokens > 0;

  __device__ TileWriter(const CUtensorMap& map, char* staging, int warpgroup)
      : map_(map),
        buffer_(staging + warpgroup * kBufferTokens * kRowBytes),
        warpgroup_(warpgroup) {}

  // Every warp of the warpgroup has finished with `terms` when this returns.
  template <class Sum, class Terms>
  __device__ void write(const Sum (&sums)[Tokens / 2], const Terms& terms, DType dtype,
                        TileOrigin origin) {
    if (dtype == DType::Float16) {
      round<Float16>(sums, terms);
    } else {
      round<BFloat16>(sums, terms);
    }
    token_ = origin.token;
    channel_ = origin.channel + warpgroup_ * kWarpgroupChannels;
    store<0, kBufferTokens>();
  }

  // Once between two calls of `write`.
  __device__ void write_held() {
    if (kHoldsBack && token_ >= 0) store<kBufferTokens, kHeldTokens>();
  }

  __device__ void finish() {
    write_held();
    await_buffer();
  }

 private:
  template <class Half, class Sum, class Terms>
  __device__ void round(const Sum (&sums)[Tokens / 2], const Terms& terms) {
    const int lane = threadIdx.x % kWarpSize;
    const int channel = threadIdx.x / kWarpSize * 16 + lane / 4;
    const float scales[] = {terms.channel_scales[channel], terms.channel_scales[channel + 8]};
    const float bias[] = {terms.bias[channel], terms.bias[channel + 8]};
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      const float2 token_scales =
          reinterpret_cast<const float2*>(terms.token_scales)[i / 2 * 4 + lane % 4];
      pairs_[i / 4][i % 4] = ptx::pack_pair<Half>(
          scale_sum(static_cast<float>(sums[2 * i]), token_scales.x, scales[i % 2], bias[i % 2]),
          scale_sum(static_cast<float>(sums[2 * i + 1]), token_scales.y, scales[i % 2],
                    bias[i % 2]));
    }
  }

  template <int First, int Count>
  __device__ void store() {
    // Lanes 0-7 and 8-15 address the two halves of a warp's channels; 16-31 the next 8 tokens.
    const int lane = threadIdx.x % kWarpSize;
    const int piece = threadIdx.x / kWarpSize % 4 * 2 + lane / 8 % 2;
    char* row = buffer_ + (lane / 16 * 8 + lane % 8) * kRowBytes + (piece ^ (lane % 8)) * 16;
    await_buffer();
#pragma unroll
    for (int token = 0; token < Count; token += 16) {
      ptx::store_transposed(row + token * kRowBytes, pairs_[(First + token) / 16]);
    }
    ptx::publish_to_tma();
    ptx::sync_threads(1 + warpgroup_, kWarpgroupSize);
    if (leads()) {
#pragma unroll
      for (int token = 0; token < Count; token += kStoreTokens) {
        ptx::store_tile(buffer_ + token * kRowBytes, map_, token_ + First + token, channel_);
      }
    }
    __syncwarp();
  }

  __device__ void await_buffer() const {
    if (leads()) ptx::await_store_reads();
    __syncwarp();
    ptx::sync_threads(1 + warpgroup_, kWarpgroupSize);
  }

  __device__ static bool leads() { return threadIdx.x % kWarpgroupSize == 0; }

  const CUtensorMap& map_;
  char* buffer_;
  int warpgroup_;
  int token_ = -1;  // until the first tile
  int channel_ = 0;
  std::uint32_t pairs_[Tokens / 16][4] = {};
};

}  // namespace narrowbit::cuda
