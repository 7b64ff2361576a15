// Which kernel multiplies two operands, and in what shape. Plain C++, testable without a GPU.
#pragma once

#include "cuda/hardware.hpp"
#include "cuda/matmul/plan.hpp"

namespace narrowbit::cuda {

MatmulPlan choose_matmul_plan(const Matmul& problem, const Hardware& hardware);

// For tokens that are shared among `experts`, whose weights are stacked in `problem`.
MatmulPlan choose_grouped_plan(const Matmul& problem, std::int64_t experts,
                               const Hardware& hardware);

}  // namespace narrowbit::cuda
