// From a tile of sums to the output, for any output dtype and strides.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/matmul/row_groups.hpp"
#include "cuda/ptx/convert.cuh"
#include "problems/matmul.hpp"

namespace narrowbit::cuda {

struct TileOrigin {
  std::int64_t token;
  std::int64_t channel;
};

// Where a tile's operands start, and where its results go.
struct TilePlace {
  TileOrigin origin;
  int tokens;
  std::int64_t first_column;
  std::int64_t columns;  // of the output
  const int* rows;       // of the output, for each token; null if they are the tokens' own
};

// A tile's scales and bias in shared memory, fetched early so that the epilogue waits for nothing.
template <int Channels, int Tokens>
struct alignas(16) EpilogueTerms {
  float token_scales[Tokens];
  float channel_scales[Channels];
  float bias[Channels];

  // `Interleaved` channels are in the order of interleaved_tile_map.
  template <bool Interleaved = false>
  __device__ void load(const Matmul& problem, TileOrigin origin, int thread, int threads) {
    const bool applied = problem.scales_vary_along_k();  // by the main loop
    for (int i = thread; i < larger(Channels, Tokens); i += threads) {
      const std::int64_t token = smaller(origin.token + smaller(i, Tokens - 1), problem.m - 1);
      std::int64_t channel = smaller(origin.channel + i, problem.n - 1);
      if (Interleaved) channel = channel / 16 * 8 + channel % 8 + channel / 8 % 2 * (problem.n / 2);
      const float token_scale = applied ? 1.0F : problem.a_scales.at(token);
      const float channel_scale = applied ? 1.0F : problem.weight_scales.at(channel);
      const float channel_bias = problem.bias_at(channel);
      if (i < Tokens) token_scales[i] = token_scale;
      if (i < Channels) channel_scales[i] = channel_scale, bias[i] = channel_bias;
    }
  }
};

template <class Sum>
struct alignas(16) Quad {
  Sum values[4];

  __device__ void add(const Quad& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] += other.values[i];
  }
};

// Sums in shared memory, token by token. The padding spreads a fragment over all banks.
template <class Sum, int Channels, int Tokens>
struct SumTile {
  Quad<Sum> quads[Tokens][Channels / 4 + 1];

  // Stores a warp's 16x8 MMA fragment.
  __device__ void store(int channel, int token, const Sum* fragment) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto* row = reinterpret_cast<Sum*>(quads[token + lane % 4 * 2 + i % 2]);
      row[channel + lane / 4 + i / 2 * 8] = fragment[i];
    }
  }
};

// Writes a tile, four channels at a time. `total(token, quad)` adds up the parts of K.
template <int Channels, int Tokens, class Total>
__device__ void write_tile(const Matmul& problem, const TilePlace& place,
                           const EpilogueTerms<Channels, Tokens>& terms, int thread, int threads,
                           Total total) {
  constexpr int kQuads = Channels / 4;
  const Matrix& out = problem.out;
  const int bytes = out.dtype == DType::Float32 ? 4 : 2;
  const bool aligned = out.column_stride == 1 && out.row_stride % 4 == 0 &&
                       reinterpret_cast<std::uintptr_t>(out.data) % (4 * bytes) == 0;
  // `threads` is a multiple of kQuads, so a thread keeps its channels.
  const int quad = thread % kQuads;
  const std::int64_t column = place.first_column + 4 * quad;
  if (column >= place.columns) return;
  const auto scales = reinterpret_cast<const Quad<float>*>(terms.channel_scales)[quad];
  const auto bias = reinterpret_cast<const Quad<float>*>(terms.bias)[quad];

#pragma unroll 2
  for (int token = thread / kQuads; token < place.tokens; token += threads / kQuads) {
    const std::int64_t row = place.rows == nullptr ? place.origin.token + token : place.rows[token];
    const auto sums = total(token, quad);
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = static_cast<float>(sums.values[i]);
    if constexpr (std::is_same_v<decltype(sums), const Quad<std::int32_t>>) {
      if (problem.zero_points.data != nullptr) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[i] =
              remove_zero_point(sums.values[i], problem.zero_points.at(row),
                                problem.weight_row_sums.at(smaller(column + i, problem.n - 1)));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = scale_sum(values[i], terms.token_scales[token], scales.values[i], bias.values[i]);
    }

    void* address = static_cast<char*>(out.data) + out.offset(row, column) * bytes;
    if (!aligned || column + 4 > place.columns) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column + i < place.columns)
          store_float(address, out.dtype, i * out.column_stride, values[i]);
      }
    } else if (out.dtype == DType::Float32) {
      *static_cast<float4*>(address) = {values[0], values[1], values[2], values[3]};
    } else if (out.dtype == DType::Float16) {
      *static_cast<uint2*>(address) = {ptx::pack_pair<Float16>(values[0], values[1]),
                                       ptx::pack_pair<Float16>(values[2], values[3])};
    } else {
      *static_cast<uint2*>(address) = {ptx::pack_pair<BFloat16>(values[0], values[1]),
                                       ptx::pack_pair<BFloat16>(values[2], values[3])};
    }
  }
}

// Tokens vary fastest, so that neighbouring blocks share weights in L2.
__device__ inline TileOrigin tile_origin(const Matmul& problem, unsigned tile, int channels,
                                         int tokens) {
  const auto token_tiles = static_cast<unsigned>(ceil_div(problem.m, tokens));
  return {std::int64_t{tile % token_tiles} * tokens, std::int64_t{tile / token_tiles} * channels};
}

__device__ inline TilePlace plain_place(const Matmul& problem, TileOrigin origin, int tokens) {
  return {origin, static_cast<int>(smaller<std::int64_t>(problem.m - origin.token, tokens)),
          origin.channel, problem.n, nullptr};
}

// Reads the table, so it must follow await_previous_kernel. A tile may reach into the next
// expert's tokens and channels, whose sums are never written.
__device__ inline TilePlace grouped_place(const RowGroups& groups, unsigned tile, int channels) {
  const auto across = static_cast<unsigned>(ceil_div(groups.channels, channels));
  const GroupTile group = groups.tiles[tile / across];
  const std::int64_t column = std::int64_t{tile % across} * channels;
  return {{group.first_token, group.expert * groups.channels + column},
          group.tokens,
          column,
          groups.channels,
          groups.out_rows + group.first_token};
}

inline std::int64_t tile_count(const Matmul& problem, int channels, int tokens,
                               const RowGroups& groups = {}) {
  if (groups.tiles != nullptr) return groups.tile_count * ceil_div(groups.channels, channels);
  return ceil_div(problem.m, tokens) * ceil_div(problem.n, channels);
}

}  // namespace narrowbit::cuda
