// The CPU back end. It also defines the CPU half of narrowbit/runtime.hpp.
#pragma once

#include <string>

#include "problems/attention.hpp"
#include "problems/block_quantization.hpp"
#include "problems/decoding.hpp"
#include "problems/four_bit.hpp"
#include "problems/fused.hpp"
#include "problems/grouped_matmul.hpp"
#include "problems/head_quantization.hpp"
#include "problems/matmul.hpp"
#include "problems/rounding.hpp"
#include "problems/row_quantization.hpp"
#include "problems/statistics.hpp"

namespace narrowbit::cpu {

void run(const RowQuantization& problem);
void run(const BlockQuantization& problem);
void run(const TensorScale& problem);
void run(const Dequantization& problem);
void run(const FourBitQuantization& problem);
void run(const ScaleNesting& problem);
void run(const FourBitDequantization& problem);
void run(const TableFill& problem);
void run(const ScaleSearch& problem);
void run(const CompensatedRounding& problem);
void run(const Matmul& problem);
void run(const GroupedMatmul& problem);
void run(const ColumnAmax& problem);
void run(const SquaredError& problem);
void run(const LogitComparison& problem);
void run(const RowSums& problem);
void run(const TokenGroupQuantization& problem);
void run(const MeanSubtraction& problem);
void run(const ChannelQuantization& problem);
void run(const Attention& problem);
void run(const Normalization& problem);
inline void run(const AddedProduct& problem) { run(problem.product), run(problem.addition); }
void run(const Activating& problem);
inline void run(const GatedProduct& problem) { run(problem.product), run(problem.activation); }
void run(const HeadRotation& problem);
void run(const DecodeAttention& problem);

// These read no tensor memory.
std::string kernel_name(const Attention& problem);
std::string kernel_name(const GroupedMatmul& problem);
std::string kernel_name(const Matmul& problem);

}  // namespace narrowbit::cpu
