// The inner loops of calibrated int4 rounding, which only the bindings call. They run on the CPU,
// and give the same bits on every instruction set.
//
// A weight is passed transposed, as [inputs, outputs]: outputs are independent, so they share a
// vector. Every tensor is contiguous, and fp32 unless stated. Values must be finite.
#pragma once

#include "narrowbit/context.hpp"
#include "narrowbit/tensor.hpp"

namespace narrowbit {

// Finds the scale of each group of consecutive inputs, for each output. Candidates run from
// amax / 7 down to a half of that, so that the largest weights may clip. The one with the least
// sum of importance[input] * (weight - rounded weight)^2 wins, and that sum goes to `errors`.
// `importance` is [inputs]. `scales` and `errors` are [groups, outputs]; groups divide the inputs.
void search_int4_scales(const Context& context, const TensorView& weight,
                        const TensorView& importance, const TensorView& scales,
                        const TensorView& errors);

// Rounds one input after another, each making up for the errors of those before it:
//
//   target   = weight[j] + errors[j] + sum over i < j of feedback[j, i] * errors[i]
//   codes[j] = target / steps[j], rounded to nearest even and clamped to [-8, 7]
//   errors[j] becomes weight[j] - codes[j] * steps[j]
//
// So `errors` comes in with what earlier blocks of inputs hand on. `steps` are positive. They, the
// errors and the int8 `codes` have the shape of `weight`; `feedback` is [inputs, inputs].
void round_int4_compensating(const Context& context, const TensorView& weight,
                             const TensorView& steps, const TensorView& feedback,
                             const TensorView& errors, const TensorView& codes);

}  // namespace narrowbit
