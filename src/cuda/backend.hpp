// The CUDA back end, in plain C++. It also defines the CUDA half of narrowbit/runtime.hpp.
// A build without nvcc links no_cuda.cpp in its place.
#pragma once

#include <cstddef>
#include <string>

#include "problems/attention.hpp"
#include "problems/block_quantization.hpp"
#include "problems/decoding.hpp"
#include "problems/four_bit.hpp"
#include "problems/fused.hpp"
#include "problems/grouped_matmul.hpp"
#include "problems/head_quantization.hpp"
#include "problems/matmul.hpp"
#include "problems/row_quantization.hpp"
#include "problems/statistics.hpp"

namespace narrowbit::cuda {

struct Queue {
  int device = 0;
  void* stream = nullptr;
};

void run(const RowQuantization& problem, Queue queue);
void run(const BlockQuantization& problem, Queue queue);
void run(const TensorScale& problem, Queue queue);
void run(const Dequantization& problem, Queue queue);
void run(const FourBitQuantization& problem, Queue queue);
void run(const ScaleNesting& problem, Queue queue);
void run(const FourBitDequantization& problem, Queue queue);
void run(const TableFill& problem, Queue queue);
void run(const Matmul& problem, Queue queue);
void run(const GroupedMatmul& problem, Queue queue);
void run(const ColumnAmax& problem, Queue queue);
void run(const SquaredError& problem, Queue queue);
void run(const LogitComparison& problem, Queue queue);
void run(const RowSums& problem, Queue queue);
void run(const TokenGroupQuantization& problem, Queue queue);
void run(const MeanSubtraction& problem, Queue queue);
void run(const ChannelQuantization& problem, Queue queue);
void run(const Attention& problem, Queue queue);
void run(const Normalization& problem, Queue queue);
void run(const AddedProduct& problem, Queue queue);
void run(const Activating& problem, Queue queue);
void run(const GatedProduct& problem, Queue queue);
void run(const HeadRotation& problem, Queue queue);
void run(const DecodeAttention& problem, Queue queue);

// For a MeanSubtraction or a ChannelQuantization, at an address aligned to 16.
std::size_t channel_workspace_bytes(const HeadShape& shape);

// These read no tensor memory.
std::size_t workspace_bytes(const Attention& problem, int device);
std::string kernel_name(const Attention& problem, int device);
std::size_t workspace_bytes(const GroupedMatmul& problem, int device);
std::string kernel_name(const GroupedMatmul& problem, int device);
std::string kernel_name(const Matmul& problem, int device);
bool dequantizing_is_faster(const Matmul& problem, int device);

bool has_fp8_matmul(int device);

}  // namespace narrowbit::cuda
