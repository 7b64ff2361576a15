// The one way to start a kernel.
#pragma once

#include <atomic>
#include <cstdint>
#include <stdexcept>

#include "cuda/backend.hpp"
#include "cuda/device.hpp"

namespace narrowbit::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;
inline constexpr std::int64_t kMaxGrid = 0x7FFFFFFF;

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
};

// The same in every lane, and known to the compiler to be so.
__device__ inline int warp_index() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0); }

// On Hopper a kernel may start while the one before it in the stream still runs, which hides launch
// latency. So every kernel calls this before it reads or writes global memory; a prefetch into L2
// may come first.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Each launch's parameters miss the constant cache once for each line. Touching them before
// await_previous_kernel takes those misses off the critical path.
template <class Parameters>
__device__ void touch_parameters(const Parameters& parameters) {
  const auto* words = reinterpret_cast<const std::uint32_t*>(&parameters);
  std::uint32_t mixed = words[sizeof(Parameters) / 4 - 1];
#pragma unroll
  for (int i = 0; i < sizeof(Parameters) / 4; i += 16) mixed ^= words[i];
  if (mixed == 0x9E3779B9) __nanosleep(0);  // a harmless use that the compiler cannot drop
}

template <auto Kernel>
void allow_large_shared_memory(int device) {
  static std::atomic<std::uint64_t> allowed_devices = 0;
  const std::uint64_t bit = device < 64 ? std::uint64_t{1} << device : 0;
  if ((allowed_devices.load() & bit) != 0) return;
  check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             hardware(device).shared_bytes),
        "raising the shared memory limit");
  allowed_devices |= bit;
}

template <auto Kernel, class... Arguments>
void launch(const LaunchShape& shape, Queue queue, const Arguments&... arguments) {
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (hardware(queue.device).hopper) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const DeviceScope scope(queue.device);
  if (shape.shared_bytes > 48 * 1024) allow_large_shared_memory<Kernel>(queue.device);
  const cudaLaunchConfig_t config{shape.grid,
                                  dim3(shape.threads),
                                  static_cast<std::size_t>(shape.shared_bytes),
                                  static_cast<cudaStream_t>(queue.stream),
                                  attributes,
                                  count};
  check(cudaLaunchKernelEx(&config, Kernel, arguments...), "launching a kernel");
}

// For a kernel that needs a block for each item.
inline unsigned checked_grid(std::int64_t items) {
  if (items > kMaxGrid) throw std::invalid_argument("the tensors have more than 2^31 tiles");
  return items;
}

// Enough blocks to fill the GPU, for a kernel that strides over `items`.
inline unsigned strided_grid(std::int64_t items, Queue queue) {
  return clamped<std::int64_t>(items, 1, hardware(queue.device).multiprocessors * 16);
}

}  // namespace narrowbit::cuda
