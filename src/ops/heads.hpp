// From arguments of shape [batch, heads, tokens, channels] to the operands that kernels take.
#pragma once

#include "ops/checks.hpp"
#include "problems/heads.hpp"

namespace narrowbit::ops {

// Checks the rank and the number of channels.
HeadShape head_shape(const Argument& argument);

// Of up to four dimensions, which are taken as the last ones.
HeadTensor as_heads(const TensorView& view);

}  // namespace narrowbit::ops
