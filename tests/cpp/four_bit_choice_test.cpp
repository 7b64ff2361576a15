// CUDA's kernel choices for 4-bit weights, which need no GPU to check.
#include "cuda/matmul/four_bit_choice.hpp"

#include <gtest/gtest.h>

#include <algorithm>

namespace narrowbit::cuda {
namespace {

constexpr Hardware kH100{132, true, 227 * 1024};
constexpr Hardware kA100{108, false, 163 * 1024};
constexpr Hardware kRtx4090{128, false, 99 * 1024};

Matmul product(std::int64_t m, std::int64_t n, std::int64_t k, DType a = DType::BFloat16) {
  Matmul problem;
  problem.m = m, problem.n = n, problem.k = k;
  problem.a = {nullptr, a, k};
  problem.weight = {nullptr, DType::UInt8, k / 2};
  problem.out = {nullptr, a, n};
  return problem;
}

MatmulKernel kernel(const Matmul& problem, const Hardware& hardware = kH100) {
  return choose_four_bit_plan(problem, hardware).kernel;
}

TEST(FourBitChoice, TheKernelFollowsTheNumberOfTokens) {
  EXPECT_EQ(kernel(product(8, 4096, 4096)), MatmulKernel::FourBitSliced);
  EXPECT_EQ(kernel(product(16, 4096, 4096)), MatmulKernel::Sm90Split);
  EXPECT_EQ(kernel(product(16, 4096, 4096), kA100), MatmulKernel::FourBitSliced);
  EXPECT_FALSE(dequantizing_is_faster(product(512, 4096, 4096), kH100));
  EXPECT_TRUE(dequantizing_is_faster(product(512, 4096, 4096), kA100));
  EXPECT_TRUE(dequantizing_is_faster(product(4096, 4096, 4096), kH100));
}

TEST(FourBitChoice, WhatTheTensorCoresCannotTakeGoesToTheGeneralKernel) {
  alignas(16) static char bytes[32];
  Matmul shifted_codes = product(4, 64, 256);
  shifted_codes.weight.data = bytes + 8;
  Matmul strided_tokens = product(4, 64, 256);
  strided_tokens.a.row_stride = 257;
  for (const Matmul& problem : {product(4, 64, 0), product(4, 64, 272), product(4, 64, 33),
                                product(4, 64, 256, DType::Float32), product(4, 1 << 20, 1 << 17),
                                shifted_codes, strided_tokens}) {
    EXPECT_EQ(kernel(problem), MatmulKernel::FourBitGeneral) << problem.n << " x " << problem.k;
  }
}

void expect_launchable(const Matmul& problem, const Hardware& hardware) {
  const MatmulPlan plan = choose_four_bit_plan(problem, hardware);
  SCOPED_TRACE(to_string(problem, plan));
  EXPECT_LE(shared_bytes(problem, plan), hardware.shared_bytes);
  if (plan.kernel == MatmulKernel::FourBitSliced) {
    EXPECT_LE(plan.splits,
              smaller<std::int64_t>(ceil_div(problem.k, kSliceDepth), kSlicedMaxWarps));
    return;
  }
  EXPECT_TRUE(std::ranges::any_of(kSm90FourBitTiles, [&](const FourBitTile& tile) {
    return tile.channels == plan.channels && tile.tokens == plan.tokens && tile.crews == plan.crews;
  }));
  EXPECT_GE(plan.stages, 2);  // a consumer holds one stage while it waits for the next
  EXPECT_LE(plan.stages * plan.crews, kSm90MaxStages);
  EXPECT_LE(plan.splits * plan.crews,
            smaller<std::int64_t>(ceil_div(problem.k, kStageDepth), kSm90MaxSplits));
}

TEST(FourBitChoice, EveryPlanCanLaunch) {
  for (const Hardware& hardware : {kH100, kA100, kRtx4090, Hardware{16, true, 227 * 1024}}) {
    for (std::int64_t m = 1; m < 100000; m += 1 + m / 2) {
      for (const std::int64_t n : {1, 1000, 4096, 128256}) {
        for (const std::int64_t k : {32, 288, 4096, 14336, 65536})
          expect_launchable(product(m, n, k), hardware);
      }
    }
  }
}

}  // namespace
}  // namespace narrowbit::cuda
