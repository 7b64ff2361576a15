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
inline constexpr int kSmallRowThreads = 128;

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

// Calls `store(i, codes)` with the codes of quantize_rows, for a row whose largest magnitude is
// `amax`. Returns the scale.
template <class Format, int Chunks, class Store>
__device__ float encode_chunks(const Chunk<Format> (&chunks)[Chunks], float amax, DType dtype,
                               Store store) {
  const Coding coding = token_coding(amax, dtype);
  const auto encode_each = [&](auto encode) {
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      ChunkValues values[1];
      uint2 codes[1] = {};
      chunks[i].decode(values[0]);
      encode(values, codes);
      store(i, codes[0]);
    }
  };
  // Spelled so that the compiler can leave out every other option.
  const auto encode_as = [&](DType known) {
    RowQuantization plain;
    plain.code_dtype = known;
    const Coding dividing{coding.scale, fabsf(coding.scale)};
    encode_each(
        [&](auto& values, auto& codes) { encode_in_registers(plain, dividing, values, codes); });
  };
  if (!can_encode_in_registers({}, coding, amax)) {
    encode_each([&](auto& values, auto& codes) {
#pragma unroll
      for (int j = 0; j < kChunkColumns; ++j) {
        (j < 4 ? codes[0].x : codes[0].y) |= encode_extreme(values[0][j], coding, dtype)
                                             << j % 4 * 8;
      }
    });
  } else if (dtype == DType::Int8) {
    encode_as(DType::Int8);
  } else {
    encode_as(DType::Float8E4M3);
  }
  return coding.scale;
}

// The bits of an fp32.
template <class Format, int Chunks>
__device__ std::uint32_t largest_magnitude(const Chunk<Format> (&chunks)[Chunks]) {
  PartialRange range;
  std::uint32_t pair = 0;
#pragma unroll
  for (const auto& chunk : chunks) {
#pragma unroll
    for (const std::uint32_t word : chunk.words) {
      if constexpr (std::is_same_v<Format, Float32>) {
        range.add_magnitude(float_from_bits(word));
      } else {
        pair = ptx::max_magnitude_pair<Format>(pair, word);
      }
    }
  }
  if constexpr (!std::is_same_v<Format, Float32>) {
    const float2 halves = ptx::unpack_pair<Format>(pair);
    range.add_magnitude(halves.x), range.add_magnitude(halves.y);
  }
  return magnitude_bits(range.amax);
}

// Last rows first: L2 still holds the end of what the product before wrote, and will hold the start
// of what the product after reads.
__device__ inline unsigned block_from_end() { return gridDim.x - 1 - blockIdx.x; }

__device__ inline TokenPlace place_of(unsigned row, std::int64_t tokens) {
  const unsigned batch = row / static_cast<unsigned>(tokens);
  return {batch, row - batch * static_cast<unsigned>(tokens)};
}

template <class Format, int Chunks>
class BlockRow {
 public:
  __device__ explicit BlockRow(int columns) : count_(columns / kChunkColumns) {}

  __device__ unsigned index() const { return block_from_end(); }
  __device__ bool owns(int i) const { return threadIdx.x + i * blockDim.x < count_; }
  // A thread past the row's end repeats the last chunk, which cannot change the range.
  __device__ int chunk(int i) const {
    return smaller<int>(threadIdx.x + i * blockDim.x, count_ - 1);
  }

  // Writes the block's row of a contiguous matrix.
  template <class Stored>
  __device__ void write(void* matrix, int i, const Stored& stored) const {
    Stored* own = static_cast<Stored*>(matrix) + std::int64_t{index()} * count_ + threadIdx.x;
    if (owns(i)) own[i * blockDim.x] = stored;
  }

  __device__ void finish(const TokenOutput& out) {
    if (out.scales == nullptr) {
#pragma unroll
      for (int i = 0; i < Chunks; ++i) write(out.data, i, chunks[i]);
      return;
    }
    const float amax = float_from_bits(team.max(largest_magnitude(chunks)));
    const float scale = encode_chunks(chunks, amax, out.dtype,
                                      [&](int i, uint2 codes) { write(out.data, i, codes); });
    if (threadIdx.x == 0) out.scales[index()] = scale;
  }

  Chunk<Format> chunks[Chunks];
  BlockTeam team;

 private:
  int count_;
};

// Calls `body(format, chunks, shape)`. Few rows want many threads each, for latency. Many rows want
// small blocks, so that some load while others reduce. A kernel that `StaysPacked` has registers
// for twice the chunks of 16-bit floats.
template <bool StaysPacked = false, class Body>
void dispatch_rows(const TokenOutput& out, Queue queue, Body body) {
  const int count = out.columns / kChunkColumns;
  const bool are_few = out.rows <= hardware(queue.device).multiprocessors;
  const int wanted_threads = are_few ? kMaxRowThreads : kSmallRowThreads;
  dispatch_float(out.rounding, [&]<class Format>(Format format) {
    const auto run_with = [&](auto chunks) {
      const int threads = round_up(ceil_div(count, chunks()), kWarpSize);
      body(format, chunks, LaunchShape{checked_grid(out.rows), threads});
    };
    if (count <= wanted_threads) return run_with(std::integral_constant<int, 1>{});
    if (count <= 2 * wanted_threads) return run_with(std::integral_constant<int, 2>{});
    if constexpr (StaysPacked && !std::is_same_v<Format, Float32>) {
      if (count > 4 * wanted_threads) return run_with(std::integral_constant<int, 8>{});
    }
    run_with(std::integral_constant<int, 4>{});
  });
}

}  // namespace narrowbit::cuda
