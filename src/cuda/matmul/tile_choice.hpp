// Which kernel multiplies two operands, and in what shape. Plain C++, testable without a GPU.
//
// Every kernel puts weight rows ("channels") on the tensor cores' wide side and activation rows
// ("tokens") on the narrow one, so few tokens waste little and weights can be decoded in registers.
#pragma once

#include <cstdint>
#include <string>

#include "cuda/hardware.hpp"
#include "problems/matmul.hpp"

namespace narrowbit::cuda {

enum class MatmulKernel : std::uint8_t {
  Sm80,            // mma.sync; any GPU, strides and alignment
  Sm90Split,       // one tile a cluster, whose blocks share out K; any output
  Sm90Persistent,  // pairs of blocks walk the tiles and share their tokens; 16-bit output
};

struct MatmulPlan {
  MatmulKernel kernel = MatmulKernel::Sm80;
  int channels = 0;
  int tokens = 0;
  // The rest is for Hopper, and counts K in blocks of 128.
  int stages = 0;
  int splits = 1;
  int promotion_blocks = 0;  // how long fp8 sums stay in the tensor cores' narrow accumulators
  int band_tiles = 0;        // token tiles that are swept together, to share weights in L2
};

inline constexpr int kSm90SharedBytes = 227 * 1024;
inline constexpr int kSm90MaxStages = 16;
inline constexpr int kSm90MaxSplits = 8;         // the largest portable cluster
inline constexpr int kSm90HeaderBytes = 3072;    // barriers and epilogue terms
inline constexpr int kSm90StagingBytes = 32768;  // the persistent kernel's output buffers
inline constexpr int kSm90BlockScaleBytes = 1024;

constexpr int sm90_stage_bytes(int channels, int tokens, int token_bytes, bool block_scales) {
  return (channels + tokens * token_bytes) * 128 + (block_scales ? kSm90BlockScaleBytes : 0);
}

// The dynamic shared memory of a Hopper plan.
int shared_bytes(const Matmul& problem, const MatmulPlan& plan);

// Whether rows start on 16-byte boundaries and have unit stride.
bool has_aligned_rows(const Matrix& matrix);

MatmulPlan choose_matmul_plan(const Matmul& problem, const Hardware& hardware);
std::string to_string(const Matmul& problem, const MatmulPlan& plan);

}  // namespace narrowbit::cuda
