// One stage of one operand in shared memory, and how it gets there.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/matmul/sm80_operands.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "problems/matrix.hpp"

namespace narrowbit::cuda {

inline constexpr int kSm80Threads = 256;

template <int Rows, int Depth, int Bytes>
struct Slab {
  using Element = std::conditional_t<Bytes == 1, std::uint8_t,
                                     std::conditional_t<Bytes == 2, std::uint16_t, std::uint32_t>>;
  static constexpr int kWidth = 16 / Bytes;
  static constexpr int kPieces = Depth / kWidth;
  static constexpr int kRowsAtOnce = kSm80Threads / kPieces;
  // Keeps two rows' 16-byte reads in different banks.
  static constexpr int kPitch = Bytes == 1 ? kPieces | 4 : kPieces + 1;

  Words<4> pieces[Rows][kPitch];

  // This lane's 16 values of a warp's 64.
  __device__ Words<4 * Bytes> read(int row, int depth_warp) const {
    const int piece = (depth_warp * 4 + threadIdx.x % 4) * Bytes;
    return *reinterpret_cast<const Words<4 * Bytes>*>(&pieces[row][piece]);
  }

  // One thread's walk along K. Columns past the end become zeros. Rows past it keep leftovers,
  // which reach only sums that are never written.
  class Loader {
   public:
    __device__ Loader(const Matrix& matrix, std::int64_t first_row, std::int64_t rows)
        : source_(static_cast<const Element*>(matrix.data) +
                  matrix.offset(first_row + row(), piece() * kWidth)),
          rows_(clamped<std::int64_t>(rows - first_row - row(), 0, Rows)) {}

    __device__ void load_next(Slab& slab, const Matrix& matrix, bool aligned,
                              std::int64_t columns_left) {
      if (aligned && columns_left >= Depth) {
#pragma unroll
        for (int step = 0; step < Rows; step += kRowsAtOnce) {
          if (step < rows_)
            ptx::copy_16_bytes(&slab.pieces[row() + step][piece()],
                               source_ + step * matrix.row_stride);
        }
        source_ += Depth;
        return;
      }
      const int width = clamped<std::int64_t>(columns_left - piece() * kWidth, 0, kWidth);
#pragma unroll 1
      for (int step = 0; step < rows_ && step < Rows; step += kRowsAtOnce) {
        gather(slab.pieces[row() + step][piece()], source_ + step * matrix.row_stride,
               matrix.column_stride, width);
      }
      source_ += Depth * matrix.column_stride;
    }

   private:
    __device__ static int row() { return threadIdx.x / kPieces; }
    __device__ static int piece() { return threadIdx.x % kPieces; }

    // A word at a time, or its addresses would take registers from the main loop.
    __device__ static void gather(Words<4>& words, const Element* source, std::int64_t stride,
                                  int width) {
#pragma unroll 1
      for (std::uint32_t& word : words.at) {
        std::uint32_t bits = 0;
#pragma unroll
        for (int shift = 0; shift < 32; shift += 8 * Bytes, source += stride) {
          if (width-- > 0) bits |= std::uint32_t{*source} << shift;
        }
        word = bits;
      }
    }

    const Element* source_;
    int rows_;  // from this thread's first
  };
};

}  // namespace narrowbit::cuda
