// Stands in for the CUDA back end in a build without nvcc.
#include <stdexcept>

#include "cuda/backend.hpp"
#include "narrowbit/runtime.hpp"

namespace narrowbit {
namespace {

constexpr const char* kNotBuilt =
    "this build of narrowbit has no CUDA kernels: reinstall it with nvcc on PATH";

[[noreturn]] void refuse() { throw std::runtime_error(kNotBuilt); }

}  // namespace

CudaInfo cuda_info() {
  CudaInfo info;
  info.problem = kNotBuilt;
  return info;
}

void force_sm80_path(bool /*forced*/) {}

namespace cuda {

void run(const RowQuantization& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const BlockQuantization& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const TensorScale& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const Dequantization& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const FourBitQuantization& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const ScaleNesting& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const FourBitDequantization& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const TableFill& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const Matmul& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const GroupedMatmul& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const ColumnAmax& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const SquaredError& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const LogitComparison& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const RowSums& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const TokenGroupQuantization& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const MeanSubtraction& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const ChannelQuantization& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const Attention& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const Normalization& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const GatedProduct& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const AddedProduct& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const Activating& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const HeadRotation& /*problem*/, Queue /*queue*/) { refuse(); }
void run(const DecodeAttention& /*problem*/, Queue /*queue*/) { refuse(); }
std::size_t channel_workspace_bytes(const HeadShape& /*shape*/) { refuse(); }
std::size_t workspace_bytes(const Attention& /*problem*/, int /*device*/) { refuse(); }
std::string kernel_name(const Attention& /*problem*/, int /*device*/) { refuse(); }
std::size_t workspace_bytes(const GroupedMatmul& /*problem*/, int /*device*/) { refuse(); }
std::string kernel_name(const GroupedMatmul& /*problem*/, int /*device*/) { refuse(); }
std::string kernel_name(const Matmul& /*problem*/, int /*device*/) { refuse(); }
bool dequantizing_is_faster(const Matmul& /*problem*/, int /*device*/) { refuse(); }
bool has_fp8_matmul(int /*device*/) { refuse(); }

}  // namespace cuda
}  // namespace narrowbit
