// wgmma: a warpgroup's asynchronous 64xN tile, over 32 bytes of K. The size of `sums` (N / 2) picks
// N.
#pragma once

#include <cstdint>

#include "cuda/ptx/async_copy.cuh"
#include "formats/codes.hpp"
#include "formats/floats.hpp"

namespace narrowbit::cuda::ptx {

// An operand in shared memory.
struct SharedTile {
  std::uint64_t descriptor;

  // Rows of 128 bytes in the 128-byte swizzle, aligned to 1024.
  __device__ static SharedTile swizzled(const void* shared) {
    constexpr std::uint64_t kLayout = 1ULL << 62 | (1024ULL / 16) << 32 | 1ULL << 16;
    return {kLayout | (shared_address(shared) & 0x3FFFF) >> 4};
  }

  // Along the rows of a swizzled tile.
  __device__ SharedTile step(int steps_of_32_bytes) const {
    return {descriptor + 2 * steps_of_32_bytes};
  }

  // Contiguous cells of 8 rows of 16 bytes. The strides are in bytes, from a cell to the next.
  __device__ static SharedTile in_cells(const void* shared, int along_rows, int down_rows) {
    const std::uint32_t low = (shared_address(shared) & 0x3FFFF) >> 4 | along_rows / 16 << 16;
    return {std::uint64_t(down_rows / 16) << 32 | low};
  }

  __device__ SharedTile moved(int bytes) const {
    return {(descriptor & ~0xFFFFFFFFULL) | (static_cast<std::uint32_t>(descriptor) + bytes / 16)};
  }
};

__device__ inline void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
__device__ void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <int Count>
__device__ void pin(float (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <class Integer, int Count>
__device__ void pin(Integer (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// Inline PTX must spell out every register, which only the preprocessor can do.
#define NARROWBIT_NAMES_4 "%0, %1, %2, %3"
#define NARROWBIT_NAMES_8 NARROWBIT_NAMES_4 ", %4, %5, %6, %7"
#define NARROWBIT_NAMES_16 NARROWBIT_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NARROWBIT_NAMES_32 \
  NARROWBIT_NAMES_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NARROWBIT_NAMES_36 NARROWBIT_NAMES_32 ", %32, %33, %34, %35"
#define NARROWBIT_NAMES_64                                                           \
  NARROWBIT_NAMES_32                                                                 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NARROWBIT_NAMES_68 NARROWBIT_NAMES_64 ", %64, %65, %66, %67"
#define NARROWBIT_NAMES_96                                                           \
  NARROWBIT_NAMES_64                                                                 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NARROWBIT_NAMES_112 \
  NARROWBIT_NAMES_96        \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NARROWBIT_NAMES_128                                                                \
  NARROWBIT_NAMES_112                                                                      \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"

#define NARROWBIT_4_SUMS_AT(c, i) c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3])
#define NARROWBIT_SUMS_AT(c, i) NARROWBIT_4_SUMS_AT(c, i), NARROWBIT_4_SUMS_AT(c, i + 4)
#define NARROWBIT_32_SUMS_AT(c, i)                                                    \
  NARROWBIT_SUMS_AT(c, i), NARROWBIT_SUMS_AT(c, i + 8), NARROWBIT_SUMS_AT(c, i + 16), \
      NARROWBIT_SUMS_AT(c, i + 24)
#define NARROWBIT_SUMS_4(c) NARROWBIT_4_SUMS_AT(c, 0)
#define NARROWBIT_SUMS_8(c) NARROWBIT_SUMS_AT(c, 0)
#define NARROWBIT_SUMS_16(c) NARROWBIT_SUMS_8(c), NARROWBIT_SUMS_AT(c, 8)
#define NARROWBIT_SUMS_32(c) NARROWBIT_32_SUMS_AT(c, 0)
#define NARROWBIT_SUMS_36(c) NARROWBIT_SUMS_32(c), NARROWBIT_4_SUMS_AT(c, 32)
#define NARROWBIT_SUMS_64(c) NARROWBIT_SUMS_32(c), NARROWBIT_32_SUMS_AT(c, 32)
#define NARROWBIT_SUMS_68(c) NARROWBIT_SUMS_64(c), NARROWBIT_4_SUMS_AT(c, 64)
#define NARROWBIT_SUMS_96(c) NARROWBIT_SUMS_64(c), NARROWBIT_32_SUMS_AT(c, 64)
#define NARROWBIT_SUMS_112(c) \
  NARROWBIT_SUMS_96(c), NARROWBIT_SUMS_AT(c, 96), NARROWBIT_SUMS_AT(c, 104)
#define NARROWBIT_SUMS_128(c) NARROWBIT_SUMS_96(c), NARROWBIT_32_SUMS_AT(c, 96)

// 8-bit operands, both from shared memory.
#define NARROWBIT_DEFINE_SHARED(Format, Sum, c, types, tail, n, count, r0, r1, r2)                \
  __device__ inline void wgmma(Format, Sum(&sums)[count], SharedTile a, SharedTile b,             \
                               bool accumulate) {                                                 \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " r2                                             \
                 ", 0;\n"                                                                         \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32." types " {" NARROWBIT_NAMES_##count \
                 "}, " r0 ", " r1 ", p" tail "; }"                                                \
                 : NARROWBIT_SUMS_##count(c)                                                      \
                 : "l"(a.descriptor), "l"(b.descriptor), "r"(int{accumulate}));                   \
  }

// With A from registers.
#define NARROWBIT_DEFINE_REGISTER(Format, types, tail, n, count, r0, r1, r2, r3, r4, r5)   \
  __device__ inline void wgmma(Format, float(&sums)[count], const std::uint32_t(&a)[4],    \
                               SharedTile b, bool accumulate) {                            \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " r5                                      \
                 ", 0;\n"                                                                  \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" NARROWBIT_NAMES_##count \
                 "}, {" r0 ", " r1 ", " r2 ", " r3 "}, " r4 ", p, 1, 1" tail "; }"         \
                 : NARROWBIT_SUMS_##count("+f")                                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor),          \
                   "r"(int{accumulate}));                                                  \
  }

#define NARROWBIT_DEFINE_WGMMAS(n, count, r0, r1, r2, r3, r4, r5)                                \
  NARROWBIT_DEFINE_SHARED(Int8, std::int32_t, "+r", "s32.s8.s8", "", n, count, r0, r1, r2)       \
  NARROWBIT_DEFINE_SHARED(Fp8, float, "+f", "f32.e4m3.e4m3", ", 1, 1", n, count, r0, r1, r2)     \
  NARROWBIT_DEFINE_REGISTER(Fp8, "k32.f32.e4m3.e4m3", "", n, count, r0, r1, r2, r3, r4, r5)      \
  NARROWBIT_DEFINE_REGISTER(Float16, "k16.f32.f16.f16", ", 0", n, count, r0, r1, r2, r3, r4, r5) \
  NARROWBIT_DEFINE_REGISTER(BFloat16, "k16.f32.bf16.bf16", ", 0", n, count, r0, r1, r2, r3, r4, r5)

NARROWBIT_DEFINE_WGMMAS(8, 4, "%4", "%5", "%6", "%7", "%8", "%9")
NARROWBIT_DEFINE_WGMMAS(16, 8, "%8", "%9", "%10", "%11", "%12", "%13")
NARROWBIT_DEFINE_WGMMAS(32, 16, "%16", "%17", "%18", "%19", "%20", "%21")
NARROWBIT_DEFINE_WGMMAS(64, 32, "%32", "%33", "%34", "%35", "%36", "%37")
NARROWBIT_DEFINE_WGMMAS(72, 36, "%36", "%37", "%38", "%39", "%40", "%41")
NARROWBIT_DEFINE_WGMMAS(128, 64, "%64", "%65", "%66", "%67", "%68", "%69")
NARROWBIT_DEFINE_WGMMAS(136, 68, "%68", "%69", "%70", "%71", "%72", "%73")
NARROWBIT_DEFINE_WGMMAS(192, 96, "%96", "%97", "%98", "%99", "%100", "%101")
NARROWBIT_DEFINE_WGMMAS(224, 112, "%112", "%113", "%114", "%115", "%116", "%117")
NARROWBIT_DEFINE_WGMMAS(256, 128, "%128", "%129", "%130", "%131", "%132", "%133")

}  // namespace narrowbit::cuda::ptx
