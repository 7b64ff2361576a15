// SiLU and GELU, with the same bits in every kernel that applies them.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "problems/fused.hpp"

namespace narrowbit::cuda {

class ActivationCurve {
 public:
  NARROWBIT_INLINE explicit ActivationCurve(const Activating& problem)
      : linear_(problem.linear * kMinusLog2E), cubic_(problem.cubic * kMinusLog2E) {}

  __device__ float operator()(float x) const {
    return x * ptx::fast_reciprocal(1 + ptx::fast_exp2(x * fmaf(cubic_ * x, x, linear_)));
  }

 private:
  static constexpr float kMinusLog2E = -1.442695041F;

  float linear_;
  float cubic_;
};

}  // namespace narrowbit::cuda
