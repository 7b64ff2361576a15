// The matmul kernels, each behind the plan that shapes it.
#pragma once

#include "cuda/backend.hpp"
#include "cuda/matmul/plan.hpp"
#include "cuda/matmul/row_groups.hpp"

namespace narrowbit::cuda {

void run_sm80(const Matmul& problem, const MatmulPlan& plan, Queue queue,
              const RowGroups& groups = {});
void run_sm90_split(const Matmul& problem, const MatmulPlan& plan, Queue queue,
                    const RowGroups& groups = {});
void run_sm90_persistent(const Matmul& problem, const MatmulPlan& plan, Queue queue);
// For a product of codes with scales that do not vary along K, a gate that is the same for all
// tokens, and a residual whose rows are evenly spaced.
void run_sm90_persistent(const AddedProduct& problem, const MatmulPlan& plan, Queue queue);
// For such a product too. It writes floats, and leaves `coding` to the caller.
void run_sm90_persistent(const GatedProduct& problem, const MatmulPlan& plan, Queue queue);
void run_sm90_four_bit(const Matmul& problem, const MatmulPlan& plan, Queue queue);
void run_four_bit_sliced(const Matmul& problem, const MatmulPlan& plan, Queue queue);
void run_four_bit_general(const Matmul& problem, Queue queue);

void run(const Matmul& problem, const MatmulPlan& plan, Queue queue);

}  // namespace narrowbit::cuda
