// The ways out of the persistent kernel. Each serves a warpgroup, which scales and rounds its sums
// and transposes them through shared memory.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/matmul/sm90_operands.cuh"
#include "cuda/ptx/load.cuh"
#include "problems/fused.hpp"

namespace narrowbit::cuda {

inline constexpr int kPersistentChannels = 128;
// Output leaves 64 tokens at a time, through two buffers for each warpgroup.
inline constexpr int kPassTokens = 64;
inline constexpr int kStoreTokens = 32;  // a tile's last pass may be this short
inline constexpr int kPassBytes = kPassTokens * kWarpgroupChannels * 2;
static_assert(4 * kPassBytes == kSm90StagingBytes);

template <int Tokens>
__device__ constexpr int pass_tokens(int pass) {
  return smaller(Tokens - pass * kPassTokens, int{kPassTokens});
}

__device__ inline bool leads_warpgroup() { return threadIdx.x % kWarpgroupSize == 0; }

// The others learn at their next barrier that the leader's buffers are free.
__device__ inline void await_warpgroup_stores() {
  if (leads_warpgroup()) ptx::await_store_reads();
  __syncwarp();
}

// A thread has two channels, eight apart, of two tokens in each fragment of eight.
template <int Tokens>
class SumScaler {
 public:
  __device__ explicit SumScaler(const EpilogueTerms<kPersistentChannels, Tokens>& terms)
      : token_scales_(reinterpret_cast<const float2*>(terms.token_scales) + threadIdx.x % 4) {
    const int channel = threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      scales_[i] = terms.channel_scales[channel + 8 * i], bias_[i] = terms.bias[channel + 8 * i];
  }

  template <class Half, class Sum>
  __device__ std::uint32_t pair(const Sum (&sums)[Tokens / 2], int fragment, int channel) const {
    const float2 tokens = token_scales_[4 * fragment];
    const Sum* own = sums + 4 * fragment + 2 * channel;
    return ptx::pack_pair<Half>(
        scale_sum(static_cast<float>(own[0]), tokens.x, scales_[channel], bias_[channel]),
        scale_sum(static_cast<float>(own[1]), tokens.y, scales_[channel], bias_[channel]));
  }

 private:
  const float2* token_scales_;
  float scales_[2];
  float bias_[2];
};

template <int Tokens>
class Stager {
 public:
  __device__ Stager(char* staging, int warpgroup)
      : buffers_(staging + warpgroup * 2 * kPassBytes) {}

  // Calls `send(pass, buffer)` when this thread has written its part of each.
  template <class Half, class Sum, class Send>
  __device__ void stage(const Sum (&sums)[Tokens / 2],
                        const EpilogueTerms<kPersistentChannels, Tokens>& terms, Send send) {
    const int lane = threadIdx.x % kWarpSize;
    const SumScaler<Tokens> scaler(terms);
    // Lanes 0-7 and 8-15 address the two halves of a warp's channels; 16-31 the next 8 tokens.
    const int piece = threadIdx.x / kWarpSize % 4 * 2 + lane / 8 % 2;
    const int lane_offset = (lane / 16 * 8 + lane % 8) * 128 + (piece ^ (lane % 8)) * 16;

#pragma unroll
    for (int pass = 0; pass * kPassTokens < Tokens; ++pass) {
      char* buffer = buffers_ + turn_ * kPassBytes;
      turn_ ^= 1;
#pragma unroll
      for (int row = 0; row < pass_tokens<Tokens>(pass); row += 16) {
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int fragment = (pass * kPassTokens + row) / 8 + i / 2;
          pairs[i] = scaler.template pair<Half>(sums, fragment, i % 2);
        }
        ptx::store_transposed(buffer + row * 128 + lane_offset, pairs);
      }
      send(pass, buffer);
    }
  }

 private:
  char* buffers_;
  int turn_ = 0;
};

// Stores with TMA.
template <int Tokens>
class TileWriter {
 public:
  using Target = CUtensorMap;
  static constexpr bool kInterleaves = false;

  __device__ TileWriter(const Target& map, const Matmul&, char* staging, int warpgroup)
      : map_(map), stager_(staging, warpgroup), warpgroup_(warpgroup) {}

  __device__ static void prefetch(const Target& map) { ptx::prefetch_map(map); }
  __device__ static void prefetch(const Target&, const Matmul&, TileOrigin) {}

  template <class Half, class Sums, class Terms>
  __device__ void write(const Sums& sums, const Terms& terms, TileOrigin origin) {
    stager_.template stage<Half>(sums, terms, [&](int pass, char* buffer) {
      ptx::publish_to_tma();
      finish();  // frees the other buffer for the next pass
      ptx::sync_threads(1 + warpgroup_, kWarpgroupSize);
      if (leads_warpgroup()) {
#pragma unroll
        for (int row = 0; row < pass_tokens<Tokens>(pass); row += kStoreTokens) {
          ptx::store_tile(buffer + row * kSwizzleBytes, map_,
                          origin.token + pass * kPassTokens + row,
                          origin.channel + warpgroup_ * kWarpgroupChannels);
        }
      }
      __syncwarp();
    });
  }

  __device__ static void finish() { await_warpgroup_stores(); }

 private:
  const CUtensorMap& map_;
  Stager<Tokens> stager_;
  int warpgroup_;
};

struct AddedTerms {
  RowOperand residual;
  RowOperand gate;
};

// Stores residual + gate * product, with the bits of `add_gated`. A thread takes eight channels of
// every sixteenth token, and loads their residual one pass ahead.
template <int Tokens>
class AddingWriter {
 public:
  using Target = AddedTerms;
  static constexpr bool kInterleaves = false;

  __device__ AddingWriter(const Target& target, const Matmul& problem, char* staging, int warpgroup)
      : target_(target), problem_(problem), stager_(staging, warpgroup), warpgroup_(warpgroup) {}

  __device__ static void prefetch(const Target&) {}

  // One warp calls this while the tile is being multiplied.
  __device__ static void prefetch(const Target& target, const Matmul& problem, TileOrigin origin) {
    const int lane = threadIdx.x % kWarpSize;
    const std::int64_t channel = origin.channel + lane % 2 * kWarpgroupChannels;
    const std::int64_t end = smaller(origin.token + Tokens, problem.m);
    if (channel >= problem.n) return;
#pragma unroll 1
    for (std::int64_t token = origin.token + lane / 2; token < end; token += kWarpSize / 2) {
      ptx::prefetch_to_l2(chunks_of<Float16>(target.residual.row({0, token})) + channel / 8);
    }
  }

  template <class Half, class Sums, class Terms>
  __device__ void write(const Sums& sums, const Terms& terms, TileOrigin origin) {
    constexpr int kRowStep = kWarpgroupSize / 8;
    constexpr int kRows = kPassTokens / kRowStep;
    const int thread = ptx::fresh_thread_index() % kWarpgroupSize;
    const int piece = thread % 8;
    const int first_row = thread / 8;
    const int chunks = problem_.n / 8;
    const int chunk = (origin.channel + warpgroup_ * kWarpgroupChannels) / 8 + piece;
    const int loaded_chunk = smaller(chunk, chunks - 1);
    const auto token_of = [&](int pass, int i) {
      return origin.token + pass * kPassTokens + i * kRowStep + first_row;
    };
    Chunk<Half> residuals[2][kRows];
    const auto fetch = [&](int pass) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i * kRowStep >= pass_tokens<Tokens>(pass)) continue;
        const void* row = target_.residual.row({0, smaller(token_of(pass, i), problem_.m - 1)});
        residuals[pass % 2][i] = Chunk<Half>::load_once(chunks_of<Half>(row) + loaded_chunk);
      }
    };
    fetch(0);
    ChunkValues gates = {1, 1, 1, 1, 1, 1, 1, 1};
    if (target_.gate.data != nullptr) {
      load_chunk(target_.gate.data, target_.gate.dtype, loaded_chunk, gates);
    }

    stager_.template stage<Half>(sums, terms, [&](int pass, const char* buffer) {
      if ((pass + 1) * kPassTokens < Tokens) fetch(pass + 1);
      // This also shows that the other buffer has been read.
      ptx::sync_threads(1 + warpgroup_, kWarpgroupSize);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i * kRowStep >= pass_tokens<Tokens>(pass)) continue;
        const char* row = buffer + (i * kRowStep + first_row) * kSwizzleBytes;
        const Chunk<Half> staged = chunks_of<Half>(row)[piece ^ (first_row % 8)];
        ChunkValues products;
        ChunkValues values;
        staged.decode(products);
        residuals[pass % 2][i].decode(values);
#pragma unroll
        for (int j = 0; j < 8; ++j) values[j] += products[j] * gates[j];
        if (token_of(pass, i) < problem_.m && chunk < chunks) {
          auto* out = static_cast<Chunk<Half>*>(problem_.out.data);
          out[token_of(pass, i) * chunks + chunk] = Chunk<Half>::encode(values);
        }
      }
    });
  }

  __device__ void finish() const {}

 private:
  const Target& target_;
  const Matmul& problem_;
  Stager<Tokens> stager_;
  int warpgroup_;
};

}  // namespace narrowbit::cuda
