#include "cuda/device.hpp"
#include "cuda/matmul/four_bit_choice.hpp"
#include "cuda/matmul/kernels.hpp"
#include "cuda/matmul/tile_choice.hpp"

namespace narrowbit::cuda {

void run(const Matmul& problem, const MatmulPlan& plan, Queue queue) {
  const DeviceScope scope(queue.device);  // tensor maps need a context too
  switch (plan.kernel) {
    case MatmulKernel::Sm80:
      return run_sm80(problem, plan, queue);
    case MatmulKernel::Sm90Split:
      return problem.is_four_bit() ? run_sm90_four_bit(problem, plan, queue)
                                   : run_sm90_split(problem, plan, queue);
    case MatmulKernel::Sm90Persistent:
      return run_sm90_persistent(problem, plan, queue);
    case MatmulKernel::FourBitSliced:
      return run_four_bit_sliced(problem, plan, queue);
    case MatmulKernel::FourBitGeneral:
      return run_four_bit_general(problem, queue);
  }
}

void run(const Matmul& problem, Queue queue) {
  run(problem, choose_matmul_plan(problem, hardware(queue.device)), queue);
}

void run(const AddedProduct& problem, Queue queue) {
  const auto& [product, addition] = problem;
  const MatmulPlan plan = choose_matmul_plan(product, hardware(queue.device));
  const bool has_even_rows =
      addition.tokens == product.m ||
      (addition.tokens > 1 &&
       addition.input.batch_stride == addition.tokens * addition.input.token_stride);
  const bool has_one_gate = addition.gate.batch_stride == 0 && addition.gate.token_stride == 0;
  if (plan.kernel == MatmulKernel::Sm90Persistent && !product.scales_vary_along_k() &&
      has_even_rows && has_one_gate) {
    const DeviceScope scope(queue.device);
    run_sm90_persistent(problem, plan, queue);
  } else {
    run(product, plan, queue);
    run(addition, queue);
  }
}

void run(const GatedProduct& problem, Queue queue) {
  const auto& [product, activation, coding] = problem;
  const MatmulPlan plan = choose_matmul_plan(product, hardware(queue.device));
  if (plan.kernel == MatmulKernel::Sm90Persistent && !product.scales_vary_along_k()) {
    const DeviceScope scope(queue.device);
    run_sm90_persistent(problem, plan, queue);
    if (activation.out.scales != nullptr) run(coding, queue);
  } else {
    run(product, plan, queue);
    run(activation, queue);
  }
}

std::string kernel_name(const Matmul& problem, int device) {
  return to_string(problem, choose_matmul_plan(problem, hardware(device)));
}

bool dequantizing_is_faster(const Matmul& problem, int device) {
  return dequantizing_is_faster(problem, hardware(device));
}

}  // namespace narrowbit::cuda
