// Turns bytes of 4-bit codes into the A operand of 16-bit MMAs. A warp serves 16 channels; lane
// 4g + t holds parts of its rows g and g + 8. K is counted in chunks of 32, the smallest block.
//
// One table lookup decodes both codes of a byte, whatever the format and the order of its halves.
// That is 3 instructions for two weights, where permuting bytes in registers would take 5.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/format_dispatch.cuh"
#include "cuda/launch.cuh"
#include "cuda/matmul/plan.hpp"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/load.cuh"

namespace narrowbit::cuda {

struct DecodeTables {
  std::uint32_t pairs[256][kWarpSize];  // a copy for each lane, in that lane's bank
  float nested[kNestedCodes];
};
static_assert(sizeof(DecodeTables) == kDecodeTableBytes);
inline constexpr unsigned kEntryBytes = sizeof DecodeTables::pairs[0];

inline constexpr int kWindowUnits = 4;

// Row g's in the low half, and row g + 8's in the high one.
struct Factors {
  std::uint32_t scales;
  std::uint32_t negated_zero_points;
};

template <class Half, bool ZeroPoints>
class FourBitDecoder {
 public:
  __device__ FourBitDecoder(const Matmul& problem, DecodeTables& tables)
      : problem_(problem),
        tables_(tables),
        lane_pairs_(ptx::kept(ptx::shared_address(&tables.pairs[0][threadIdx.x % kWarpSize]))),
        lane_row_(ptx::kept(threadIdx.x % kWarpSize / 4)),
        unit_shift_(smaller(problem.four_bit.block_shift - 5, problem.k % 128 == 0  ? 2
                                                              : problem.k % 64 == 0 ? 1
                                                                                    : 0)),
        lane_chunk_(ptx::kept(threadIdx.x % 4 << unit_shift_)) {}

  // The tables are ready after these two, a wait for the copies, and a barrier.
  __device__ void copy_nested_table(int threads) {
    const FourBitValues& values = problem_.four_bit;
    if (!is_nested()) return;
    nested_offset_ = *values.nested_offset;
#pragma unroll 1
    for (int first = 0; first < kNestedCodes; first += threads) {
      const int i = first + threadIdx.x;
      if (i < kNestedCodes) ptx::copy_float(tables_.nested + i, values.nested_table + i);
    }
    ptx::commit_copies();
  }

  __device__ void build_pairs(int threads) {
    constexpr int kStores = sizeof tables_.pairs / sizeof(uint4);
    const float own = problem_.four_bit.table.at[threadIdx.x % 16];
    const int first_shift = problem_.four_bit.high_first() ? 4 : 0;
#pragma unroll 4
    for (int first = 0; first < kStores; first += threads) {
      const int i = first + threadIdx.x;
      const int byte = i / (kWarpSize / 4);
      const std::uint32_t pair =
          ptx::pack_pair<Half>(__shfl_sync(kWholeWarp, own, byte >> first_shift, 16),
                               __shfl_sync(kWholeWarp, own, byte >> (4 - first_shift), 16));
      if (i < kStores) reinterpret_cast<uint4*>(tables_.pairs)[i] = {pair, pair, pair, pair};
    }
  }

  // Scales are read a window ahead of their use. A window has four units, one for each lane of a
  // quad, and a unit has as many chunks, up to four, as are sure to share a scale. `body` gets that
  // count as a constant, since a loop that does not know it repeats shuffles, and is 4% slower.
  template <class Body>
  __device__ void with_unit_chunks(Body body) const {
    if (unit_shift_ == 2) return body(std::integral_constant<int, 4>{});
    if (unit_shift_ == 1) return body(std::integral_constant<int, 2>{});
    body(std::integral_constant<int, 1>{});
  }

  // Starts to read the window at this place. What lies outside the weight repeats its edge.
  __device__ void fetch_window(int first_row, int first_chunk) {
    const FourBitValues& values = problem_.four_bit;
    const unsigned row_chunks = static_cast<unsigned>(problem_.k) / kChunkDepth;
    const unsigned chunk = smaller(first_chunk + lane_chunk_, row_chunks - 1);
    const int shift = values.block_shift - 5;
    unsigned rows[2], blocks[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i] = smaller<unsigned>(first_row + lane_row_ + 8 * i, problem_.n - 1);
      blocks[i] = (rows[i] * row_chunks + chunk) >> shift;
    }
    if (is_nested()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        stored_[i] = ptx::load_widened(static_cast<const std::uint8_t*>(values.scales) + blocks[i]);
        extra_[i] = bits_of(values.nested_scales[blocks[i] >> smaller(values.nested_shift, 31)]);
      }
    } else if (values.scale_dtype == DType::UInt8) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        stored_[i] = ptx::load_widened(static_cast<const std::uint8_t*>(values.scales) + blocks[i]);
    } else if (values.scale_dtype == DType::Float32) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        stored_[i] = static_cast<const std::uint32_t*>(values.scales)[blocks[i]];
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        stored_[i] =
            ptx::load_widened(static_cast<const std::uint16_t*>(values.scales) + blocks[i]);
    }
    if constexpr (ZeroPoints) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        extra_[i] = values.zero_points[(rows[i] / 8 * row_chunks + chunk) >> shift];
    }
  }

  // Makes the window that was fetched last the current one.
  __device__ void enter_window() {
    float scales[2];
    if (is_nested()) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        scales[i] = tables_.nested[stored_[i]] * float_from_bits(extra_[i]) + nested_offset_;
    } else {
      const DType dtype = problem_.four_bit.scale_dtype;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        scales[i] = float_from_bits(stored_[i] << (dtype == DType::BFloat16 ? 16 : 0));
        if (dtype == DType::Float16) scales[i] = Float16::decode(stored_[i]);
        if (dtype == DType::UInt8) scales[i] = decode_e8m0(stored_[i]);
      }
    }
    window_.scales = ptx::pack_pair<Half>(scales[0], scales[1]);
    if constexpr (ZeroPoints) {
      const auto negated = [&](std::uint32_t word) {
        return static_cast<float>(8 - static_cast<int>(word >> 4 * lane_row_ & 15));
      };
      window_.negated_zero_points = ptx::pack_pair<Half>(negated(extra_[0]), negated(extra_[1]));
    }
  }

  // `unit` counts from the start of this window, or of an earlier one.
  __device__ Factors factors(int unit) const {
    return {__shfl_sync(kWholeWarp, window_.scales, unit, 4),
            ZeroPoints ? __shfl_sync(kWholeWarp, window_.negated_zero_points, unit, 4) : 0};
  }

  // Where this lane finds the two weights in byte `byte` of `word`.
  __device__ std::uint32_t entry(std::uint32_t word, int byte) const {
    return __dp4a(word, kEntryBytes << 8 * byte, lane_pairs_);
  }
  __device__ std::uint32_t first_entry() const { return lane_pairs_; }

  // The weights are from row g, or with `bottom` row g + 8.
  __device__ std::uint32_t decode(std::uint32_t entry, bool bottom, Factors factors) const {
    const auto twice = [&](std::uint32_t both) { return ptx::repeat_half(both, bottom); };
    std::uint32_t pair = ptx::load_shared(entry);
    if constexpr (ZeroPoints) pair = ptx::add_pair<Half>(pair, twice(factors.negated_zero_points));
    return ptx::multiply_pair<Half>(pair, twice(factors.scales));
  }

 private:
  __device__ bool is_nested() const { return !ZeroPoints && problem_.four_bit.is_nested(); }

  const Matmul& problem_;
  DecodeTables& tables_;
  std::uint32_t lane_pairs_;
  unsigned lane_row_;
  int unit_shift_;
  unsigned lane_chunk_;
  float nested_offset_ = 0;
  std::uint32_t stored_[2] = {};
  std::uint32_t extra_[2] = {};  // the nested scale, or the word with the zero point
  Factors window_{};
};

// Calls `body` with the tokens' format, and with whether there are zero points.
template <class Body>
void dispatch_decoder(const Matmul& problem, Body body) {
  dispatch_half(problem.a.dtype, [&](auto half) {
    problem.four_bit.zero_points != nullptr ? body(half, std::true_type{})
                                            : body(half, std::false_type{});
  });
}

}  // namespace narrowbit::cuda
