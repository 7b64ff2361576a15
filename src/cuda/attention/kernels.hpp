// The steps of an attention, in their order.
#pragma once

#include "cuda/attention/plan.hpp"
#include "cuda/backend.hpp"

namespace narrowbit::cuda {

void check_starts(const Attention& problem, const AttentionPlan& plan, Queue queue);
void summarize_mask(const Attention& problem, const AttentionPlan& plan, Queue queue);
void prepare_keys_and_values(const Attention& problem, const AttentionPlan& plan, Queue queue);
void run_sm90_attention(const Attention& problem, const AttentionPlan& plan, Queue queue);
void run_sm80_attention(const Attention& problem, const AttentionPlan& plan, Queue queue);

}  // namespace narrowbit::cuda
