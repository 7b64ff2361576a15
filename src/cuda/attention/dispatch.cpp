#include "cuda/attention/kernels.hpp"
#include "cuda/device.hpp"

namespace narrowbit::cuda {

void run(const Attention& problem, Queue queue) {
  const DeviceScope scope(queue.device);
  const AttentionPlan plan = plan_attention(problem, hardware(queue.device));
  clear(problem.workspace, plan.cleared_bytes, queue);
  if (problem.is_packed()) check_starts(problem, plan, queue);
  if (plan.covers != nullptr) summarize_mask(problem, plan, queue);
  if (plan.key_slots > 0) prepare_keys_and_values(problem, plan, queue);
  plan.hopper ? run_sm90_attention(problem, plan, queue) : run_sm80_attention(problem, plan, queue);
}

std::size_t workspace_bytes(const Attention& problem, int device) {
  return plan_attention(problem, hardware(device)).bytes;
}

std::string kernel_name(const Attention& problem, int device) {
  return to_string(plan_attention(problem, hardware(device)));
}

}  // namespace narrowbit::cuda
