// Threads that reduce one value together. Every member gets the result.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"

namespace narrowbit::cuda {

// Within each run of `lanes`, a power of two. The whole warp calls this.
__device__ inline float sum_across_lanes(float value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

// The whole thread block, whose size is a multiple of the warp's.
class BlockTeam {
 public:
  __device__ int size() const { return blockDim.x; }
  __device__ int rank() const { return threadIdx.x; }
  __device__ std::int64_t id() const { return blockIdx.x; }
  __device__ std::int64_t count() const { return gridDim.x; }

  __device__ std::uint32_t max(std::uint32_t value) {
    // Two sets of slots in turn need only one barrier for each reduction.
    __shared__ std::uint32_t slots[2][kWarpSize];
    const unsigned lane = threadIdx.x % kWarpSize;
    turn_ ^= 1;
    value = __reduce_max_sync(kWholeWarp, value);
    if (lane == 0) slots[turn_][threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return __reduce_max_sync(kWholeWarp, lane < blockDim.x / kWarpSize ? slots[turn_][lane] : 0);
  }

  __device__ float sum(float value) {
    __shared__ float slots[2][kWarpSize];
    const unsigned lane = threadIdx.x % kWarpSize;
    turn_ ^= 1;
    value = sum_across_lanes(value, kWarpSize);
    if (lane == 0) slots[turn_][threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return sum_across_lanes(lane < blockDim.x / kWarpSize ? slots[turn_][lane] : 0, kWarpSize);
  }

 private:
  int turn_ = 0;
};

// 2^shift neighbouring lanes of a warp.
class LaneTeam {
 public:
  __device__ explicit LaneTeam(int shift) : shift_(shift) {}

  __device__ int size() const { return 1 << shift_; }
  __device__ int rank() const { return threadIdx.x & (size() - 1); }
  __device__ std::int64_t id() const {
    return (std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> shift_;
  }
  __device__ std::int64_t count() const { return (std::int64_t{gridDim.x} * blockDim.x) >> shift_; }

  __device__ std::uint32_t max(std::uint32_t value) const {
    const unsigned members = (kWholeWarp >> (kWarpSize - size()))
                             << (threadIdx.x % kWarpSize - rank());
    for (int distance = size() / 2; distance > 0; distance /= 2) {
      value = larger(value, __shfl_xor_sync(members, value, distance));
    }
    return value;
  }

 private:
  int shift_;
};

}  // namespace narrowbit::cuda
