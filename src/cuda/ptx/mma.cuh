// mma.sync: a warp's 16x8 tile, over 32 int8 values or 16 halves.
#pragma once

#include <cstdint>

#include "formats/codes.hpp"
#include "formats/floats.hpp"

namespace narrowbit::cuda::ptx {

#define NARROWBIT_DEFINE_MMA(Format, Sum, constraint, instruction)                                \
  __device__ inline void mma(Format, Sum(&sums)[4], const std::uint32_t(&a)[4], std::uint32_t b0, \
                             std::uint32_t b1) {                                                  \
    asm("mma.sync.aligned." instruction                                                           \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
        : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3])      \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                          \
  }

NARROWBIT_DEFINE_MMA(Int8, std::int32_t, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
NARROWBIT_DEFINE_MMA(Float16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
NARROWBIT_DEFINE_MMA(BFloat16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")

#undef NARROWBIT_DEFINE_MMA

// sums = a * b + start, over 16 unsigned bytes.
__device__ inline void mma_bytes(std::uint32_t (&sums)[4], std::uint32_t a0, std::uint32_t a1,
                                 std::uint32_t b, const std::uint32_t (&start)[4]) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.u8.u8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, "
      "%9, %10};"
      : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
      : "r"(a0), "r"(a1), "r"(b), "r"(start[0]), "r"(start[1]), "r"(start[2]), "r"(start[3]));
}

// Four matrices of 8 rows of 16 bytes. Lane i gives the address of row i, and gets word i % 4 of
// row i / 4 of each.
__device__ inline void load_matrices(std::uint32_t row, std::uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// The same for 16-bit values, with each matrix transposed.
__device__ inline void load_transposed(std::uint32_t row, std::uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

}  // namespace narrowbit::cuda::ptx
