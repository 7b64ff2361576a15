// The tensor memory accelerator: tiles between global and shared memory. What lies outside the
// tensor reads as zero and is not written.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/ptx/sm90_sync.cuh"

namespace narrowbit::cuda::ptx {

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline std::uint64_t early_eviction() {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// L2 gives up the lines of `streamed` data first. Other copies name no policy, since even the
// ordinary one slows down loads that many blocks share. Operands count from %1.
#define NARROWBIT_COPY_TILE(streamed, instruction, operands, ...)                         \
  if (streamed) {                                                                         \
    asm volatile(instruction ".L2::cache_hint " operands ", %0;" ::"l"(early_eviction()), \
                 __VA_ARGS__                                                              \
                 : "memory");                                                             \
  } else {                                                                                \
    asm volatile(instruction " " operands ";" ::"n"(0), __VA_ARGS__ : "memory");          \
  }

__device__ inline void load_tile(void* shared, const CUtensorMap& map, int row, int column,
                                 Barrier& landed, bool streamed = false) {
  NARROWBIT_COPY_TILE(streamed,
                      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
                      "[%1], [%2, {%3, %4}], [%5]", "r"(shared_address(shared)), "l"(&map),
                      "r"(column), "r"(row), "r"(landed.address()));
}

// With the map of interleaved_tile_map. `row` counts the rows as they land, and 16 divides it.
__device__ inline void load_interleaved_tile(void* shared, const CUtensorMap& map, int row,
                                             int column, Barrier& landed, bool streamed) {
  NARROWBIT_COPY_TILE(streamed,
                      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes",
                      "[%1], [%2, {%3, %6, %6, %4}], [%5]", "r"(shared_address(shared)), "l"(&map),
                      "r"(column), "r"(row / 16), "r"(landed.address()), "r"(0));
}

// Lands at the same place, and signals the same barrier, in both blocks of a cluster of two.
__device__ inline void load_tile_for_pair(void* shared, const CUtensorMap& map, int row, int column,
                                          Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address()), "h"(std::uint16_t{0b11})
      : "memory");
}

// Needs no map. The addresses and the size are multiples of 16.
__device__ inline void load_bytes(void* shared, const void* global, int bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(landed.address())
      : "memory");
}

__device__ inline void store_tile(const void* shared, const CUtensorMap& map, int row, int column,
                                  bool streamed = false) {
  NARROWBIT_COPY_TILE(streamed, "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group",
                      "[%1, {%2, %3}], [%4]", "l"(&map), "r"(column), "r"(row),
                      "r"(shared_address(shared)));
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns when this thread's stores no longer need their shared memory.
__device__ inline void await_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void publish_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Four 8x8 matrices of 16-bit values, each transposed. Lane i gives the address of row i.
__device__ inline void store_transposed(void* row, const std::uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace narrowbit::cuda::ptx
