// Reductions that calibration and the zero-point correction need.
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

// Writes the sum of each row of int8 `codes` [m, n] to `sums` (contiguous int32 [m]).
void row_sums(const Context& context, const TensorView& codes, const TensorView& sums);

}  // namespace narrowbit
