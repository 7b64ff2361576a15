// Whether two strided views have a byte in common.
#pragma once

#include "narrowbit/tensor.hpp"

namespace narrowbit::ops {

// Exact, also for views that interleave. Neither may be empty or have a negative stride.
bool share_a_byte(const TensorView& first, const TensorView& second);

}  // namespace narrowbit::ops
