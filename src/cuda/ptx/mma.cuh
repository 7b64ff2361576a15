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

}  // namespace narrowbit::cuda::ptx
