// The two ways to run a matmul.
#pragma once

#include "cpu/kernels/table.hpp"
#include "problems/matmul.hpp"

namespace narrowbit::cpu {

// For few rows: reads the weight once, straight into registers. Needs k > 0 and contiguous weight
// rows, and for 4 bits what Kernels::stream_4bit needs.
void multiply_streamed(const Matmul& problem, const Kernels& kernels);

// For many rows, and for any layout: decodes the weight in tiles that many rows then share.
void multiply_tiled(const Matmul& problem, const Kernels& kernels);

}  // namespace narrowbit::cpu
