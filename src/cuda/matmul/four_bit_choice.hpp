// The kernel for a product with 4-bit weights. Plain C++, testable without a GPU.
#pragma once

#include "cuda/hardware.hpp"
#include "cuda/matmul/plan.hpp"

namespace narrowbit::cuda {

MatmulPlan choose_four_bit_plan(const Matmul& problem, const Hardware& hardware);

// Whether decoding the whole weight and calling cuBLAS would beat that plan.
bool dequantizing_is_faster(const Matmul& problem, const Hardware& hardware);

}  // namespace narrowbit::cuda
