// The split kernel's shapes for 8-bit weights.
#include "cuda/matmul/sm90_split.cuh"

#include <stdexcept>

#include "cuda/matmul/kernels.hpp"
#include "cuda/matmul/sm90_operands.cuh"

namespace narrowbit::cuda {

void run_sm90_split(const Matmul& problem, const MatmulPlan& plan, Queue queue,
                    const RowGroups& groups) {
  dispatch_product(problem, [&]<class Operands>(Operands) {
    const bool launched = launch_if_planned<Operands, 64, 16>(problem, plan, queue, groups) ||
                          launch_if_planned<Operands, 64, 32>(problem, plan, queue, groups) ||
                          launch_if_planned<Operands, 64, 64>(problem, plan, queue, groups) ||
                          launch_if_planned<Operands, 64, 128>(problem, plan, queue, groups) ||
                          launch_if_planned<Operands, 128, 128>(problem, plan, queue, groups);
    if (!launched) throw std::logic_error("no kernel for " + to_string(problem, plan));
  });
}

}  // namespace narrowbit::cuda
