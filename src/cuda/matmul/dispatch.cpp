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

std::string kernel_name(const Matmul& problem, int device) {
  return to_string(problem, choose_matmul_plan(problem, hardware(device)));
}

bool dequantizing_is_faster(const Matmul& problem, int device) {
  return dequantizing_is_faster(problem, hardware(device));
}

}  // namespace narrowbit::cuda
