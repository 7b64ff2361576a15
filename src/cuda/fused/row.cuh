// A block holds one token in its registers, in chunks of eight columns.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/chunk.cuh"
#include "cuda/ptx/load.cuh"
#include "cuda/quantize/row_coding.cuh"
#include "cuda/teams.cuh"
#include "problems/fused.hpp"

namespace narrowbit::cuda {

inline constexpr int kMaxRowThreads = 1024;

// As in the row quantizers, the next kernel is admitted only once this one can run.
template <class Problem>
__device__ void start_pass(const Problem& problem) {
  touch_parameters(problem);
  await_previous_kernel();
  admit_next_kernel();
}

static __device__ __noinline__ std::uint32_t encode_extreme(float value, Coding coding,
                                                            DType dtype) {
  return encode_value(value, coding, dtype, false);
}

// The codes of quantize_rows, for a row whose largest magnitude is `amax`. Returns the scale.
template <int Chunks>
__device__ float encode_chunks(ChunkValues (&values)[Chunks], float amax, DType dtype,
                               uint2 (&codes)[Chunks]) {
  const Coding coding = token_coding(amax, dtype);
  RowQuantization plain;
  plain.code_dtype = dtype;
  if (can_encode_in_registers(plain, coding, amax)) {
    encode_in_registers(plain, coding, values, codes);
    return coding.scale;
  }
#pragma unroll
  for (int i = 0; i < Chunks; ++i) {
    codes[i] = {};
#pragma unroll
    for (int j = 0; j < kChunkColumns; ++j) {
      (j < 4 ? codes[i].x : codes[i].y) |= encode_extreme(values[i][j], coding, dtype) << j % 4 * 8;
    }
  }
  return coding.scale;
}

// Rounds the values to `Format`, and returns the bits of their largest magnitude.
template <class Format, int Chunks>
__device__ std::uint32_t round_chunks(ChunkValues (&values)[Chunks]) {
  PartialRange range;
#pragma unroll
  for (auto& chunk : values) {
    Chunk<Format>::encode(chunk).decode(chunk);
    PartialRange own;
#pragma unroll
    for (const float value : chunk) own.add_magnitude(value);
    range.add_magnitude(own.amax);
  }
  return magnitude_bits(range.amax);
}

template <class Format, int Chunks>
class BlockRow {
 public:
  static constexpr int kChunks = Chunks;

  __device__ explicit BlockRow(int columns) : count_(columns / kChunkColumns) {}

  __device__ bool owns(int i) const { return threadIdx.x + i * blockDim.x < count_; }
  // A thread past the row's end repeats the last chunk, which cannot change the range.
  __device__ int chunk(int i) const {
    return smaller<int>(threadIdx.x + i * blockDim.x, count_ - 1);
  }

  // Writes the block's row of a contiguous matrix.
  template <class Stored>
  __device__ void write(void* matrix, int i, const Stored& stored) const {
    if (owns(i))
      static_cast<Stored*>(matrix)[std::int64_t{blockIdx.x} * count_ + chunk(i)] = stored;
  }

  __device__ void finish(const TokenOutput& out) {
    if (out.scales == nullptr) {
#pragma unroll
      for (int i = 0; i < Chunks; ++i) write(out.data, i, Chunk<Format>::encode(values[i]));
      return;
    }
    const float amax = float_from_bits(team.max(round_chunks<Format>(values)));
    uint2 codes[Chunks];
    const float scale = encode_chunks(values, amax, out.dtype, codes);
#pragma unroll
    for (int i = 0; i < Chunks; ++i) write(out.data, i, codes[i]);
    if (threadIdx.x == 0) out.scales[blockIdx.x] = scale;
  }

  ChunkValues values[Chunks];
  BlockTeam team;

 private:
  int count_;
};

// Calls `body(format, chunks, shape)`. Few rows want many threads each, for latency. Many rows want
// small blocks, so that some load while others reduce.
template <class Body>
void dispatch_rows(const TokenOutput& out, Queue queue, Body body) {
  const int count = out.columns / kChunkColumns;
  const bool are_few = out.rows <= hardware(queue.device).multiprocessors;
  dispatch_float(out.rounding, [&](auto format) {
    const auto run_with = [&](auto chunks) {
      const int threads = round_up(ceil_div(count, chunks()), kWarpSize);
      body(format, chunks, LaunchShape{checked_grid(out.rows), threads});
    };
    if (count <= (are_few ? kMaxRowThreads : 256))
      return run_with(std::integral_constant<int, 1>{});
    if (count <= (are_few ? 2 * kMaxRowThreads : 1024))
      return run_with(std::integral_constant<int, 2>{});
    run_with(std::integral_constant<int, 4>{});
  });
}

__device__ inline TokenPlace place_of_block(std::int64_t tokens) {
  const unsigned batch = blockIdx.x / static_cast<unsigned>(tokens);
  return {batch, blockIdx.x - batch * static_cast<unsigned>(tokens)};
}

}  // namespace narrowbit::cuda
