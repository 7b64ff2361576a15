// Loads whose exact form matters.
#pragma once

#include <cstdint>

namespace narrowbit::cuda::ptx {

// Keeps a value in a register, where the compiler would work it out again in every loop.
__device__ inline std::uint32_t kept(std::uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The opposite: read anew each time, so that nothing derived from it holds a register in a loop.
__device__ inline unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ inline void prefetch_to_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// Safe while another kernel still writes there, since all writes pass through L2.
__device__ inline void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// What was written before the store that this reads is visible after it.
__device__ inline std::uint32_t load_acquiring(const std::uint32_t* global) {
  std::uint32_t word;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(global) : "memory");
  return word;
}

__device__ inline void increment_releasing(std::uint32_t* global) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(global) : "memory");
}

// From an address that was worked out as a number. The memory must not change afterwards.
__device__ inline std::uint32_t load_shared(std::uint32_t address) {
  std::uint32_t word;
  asm("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

// These leave no conversion behind, which would wait for the value long before it is needed.
__device__ inline std::uint32_t load_widened(const std::uint8_t* global) {
  std::uint32_t word;
  asm volatile("ld.global.u8 %0, [%1];" : "=r"(word) : "l"(global));
  return word;
}

__device__ inline std::uint32_t load_widened(const std::uint16_t* global) {
  std::uint32_t word;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(word) : "l"(global));
  return word;
}

}  // namespace narrowbit::cuda::ptx
