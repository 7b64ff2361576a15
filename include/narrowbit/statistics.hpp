// Reductions that calibration, the quality gate and the zero-point correction need.
#pragma once

#include "narrowbit/context.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

// Raises each element of `amax` (contiguous fp32 [n], not negative) to the largest magnitude in its
// column of `input` [m, n]. NaN sticks.
void accumulate_column_amax(const Context& context, const TensorView& input,
                            const TensorView& amax);

// Adds sum((candidate - reference)^2) to sums[0] and sum(reference^2) to sums[1]. The inputs are
// [m, n] of any float dtypes; `sums` is contiguous fp64 [2].
void accumulate_squared_error(const Context& context, const TensorView& candidate,
                              const TensorView& reference, const TensorView& sums);

// Compares two models' logits, [m, n] of any float dtypes, given the true tokens `targets`
// (contiguous int64 [m]). Each row of `figures` (contiguous fp64 [m, 3]) gets the reference's loss,
// the candidate's loss and KL(reference || candidate), in nats. Each row of `choices` (contiguous
// int64 [m, 2]) gets the two models' first likeliest tokens. A logit of NaN or +inf, or a target
// out of range, makes NaN of the figures that depend on it.
void compare_logits(const Context& context, const TensorView& reference,
                    const TensorView& candidate, const TensorView& targets,
                    const TensorView& figures, const TensorView& choices);

// Writes the sum of each row of int8 `codes` [m, n] to `sums` (contiguous int32 [m]).
void row_sums(const Context& context, const TensorView& codes, const TensorView& sums);

}  // namespace narrowbit
