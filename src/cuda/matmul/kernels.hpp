// The matmul kernels, each behind the plan that shapes it.
#pragma once

#include "cuda/backend.hpp"
#include "cuda/matmul/tile_choice.hpp"

namespace narrowbit::cuda {

void run_sm80(const Matmul& problem, const MatmulPlan& plan, Queue queue);
void run_sm90_split(const Matmul& problem, const MatmulPlan& plan, Queue queue);
void run_sm90_persistent(const Matmul& problem, const MatmulPlan& plan, Queue queue);

void run(const Matmul& problem, const MatmulPlan& plan, Queue queue);

}  // namespace narrowbit::cuda
