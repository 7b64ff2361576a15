// A matmul kernel and its shape, with the memory that they take. Plain C++.
//
// Every kernel puts weight rows ("channels") on the tensor cores' wide side and activation rows
// ("tokens") on the narrow one, so few tokens waste little and weights can be decoded in registers.
#pragma once

#include <cstdint>
#include <string>

#include "problems/matmul.hpp"

namespace narrowbit::cuda {

enum class MatmulKernel : std::uint8_t {
  Sm80,            // 8 bits; mma.sync; any GPU, strides and alignment
  Sm90Split,       // one tile a cluster, whose blocks share out K; any output
  Sm90Persistent,  // 8 bits; pairs of blocks walk the tiles and share their tokens; 16-bit output
  FourBitSliced,   // mma.sync; any GPU; the warps of a block share out K
  FourBitGeneral,  // fp32 arithmetic; any GPU, dtype, strides and alignment
};

struct MatmulPlan {
  MatmulKernel kernel = MatmulKernel::Sm80;
  int channels = 0;
  int tokens = 0;
  int stages = 0;            // of a ring
  int splits = 1;            // of K: among a cluster's blocks, or the sliced kernel's warps
  int promotion_blocks = 0;  // how many stages fp8 sums stay in the narrow accumulators
  int band_tiles = 0;        // token tiles that are swept together, to share weights in L2
  int crews = 1;             // that split a block's part of K again
  int resident_blocks = 1;   // of the sliced kernel, on one multiprocessor
};

inline constexpr int kStageDepth = 128;
inline constexpr int kSm90SharedBytes = 227 * 1024;
inline constexpr int kSm90CacheBytes = 50 << 20;
inline constexpr int kSm90MaxStages = 16;
inline constexpr int kSm90MaxSplits = 8;  // the largest portable cluster, and the most parts of K
inline constexpr int kSm90HeaderBytes = 3072;    // barriers and epilogue terms
inline constexpr int kSm90StagingBytes = 32768;  // the persistent kernel's output buffers
inline constexpr int kSwizzleBytes = 128;

inline constexpr int kChunkDepth = 32;  // the smallest block of 4-bit weights
inline constexpr int kDecodeTableBytes = 33 * 1024;
inline constexpr int kGeneralTile = 4;
inline constexpr int kSlicedChannels = 32;
inline constexpr int kSliceDepth = 256;
inline constexpr int kSlicedWarpBytes = kSlicedChannels * kSliceDepth / 2;
inline constexpr int kSlicedMaxWarps = 16;

NARROWBIT_INLINE constexpr int sum_tile_bytes(int channels, int tokens) {
  return tokens * (channels + 4) * 4;
}

// What a stage of a Hopper kernel holds.
struct StageShape {
  int weight_bytes;  // of a channel
  int token_tiles;   // each has kSwizzleBytes of every token
  bool block_scales;
  int table_bytes;  // that lie before the first stage

  [[nodiscard]] constexpr int bytes(int channels, int tokens) const {
    // Two sets of scales. A swizzled tile starts on a multiple of 1024.
    const int scale_bytes = (2 * (channels + tokens) * 4 + 1023) / 1024 * 1024;
    return channels * weight_bytes + tokens * token_tiles * kSwizzleBytes +
           (block_scales ? scale_bytes : 0);
  }
};

constexpr StageShape eight_bit_stage(int token_bytes, bool block_scales) {
  return {kStageDepth, token_bytes, block_scales, 0};
}

inline constexpr StageShape kFourBitStage{kStageDepth / 2, 2, false, kDecodeTableBytes};

struct FourBitTile {
  int channels;
  int tokens;
  int crews;
};

// The shapes in which the split kernel is built for 4-bit weights.
inline constexpr FourBitTile kSm90FourBitTiles[] = {
    {64, 16, 1}, {64, 16, 4}, {128, 16, 1}, {64, 32, 1},  {64, 32, 4},  {128, 32, 1},
    {64, 64, 1}, {64, 64, 3}, {128, 64, 1}, {64, 128, 1}, {128, 128, 1}};

StageShape stage_shape(const Matmul& problem);

// The dynamic shared memory of the kernels that have a ring.
int shared_bytes(const Matmul& problem, const MatmulPlan& plan);

// Whether rows start on 16-byte boundaries and have unit stride.
bool has_aligned_rows(const Matrix& matrix);

bool tma_can_address(const Matrix& matrix, std::int64_t rows, std::int64_t columns);

std::string to_string(const Matmul& problem, const MatmulPlan& plan);

}  // namespace narrowbit::cuda
