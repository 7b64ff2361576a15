// Loads whose exact form matters.
#pragma once

#include <cstdint>

namespace narrowbit::cuda::ptx {

// Keeps a value in a register, where the compiler would work it out again in every loop.
__device__ inline std::uint32_t kept(std::uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline void prefetch_to_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// Safe while another kernel still writes there, since all writes pass through L2.
__device__ inline void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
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
