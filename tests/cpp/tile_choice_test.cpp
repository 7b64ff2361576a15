// CUDA's kernel choices, which need no GPU to check.
#include "cuda/matmul/tile_choice.hpp"

#include <gtest/gtest.h>

#include "cuda/quantize/row_choice.hpp"

namespace narrowbit::cuda {
namespace {

constexpr Hardware kH100{132, true};

Matmul product(std::int64_t m, std::int64_t n, std::int64_t k, DType a = DType::Int8) {
  Matmul problem;
  problem.m = m, problem.n = n, problem.k = k;
  problem.a = {nullptr, a, k};
  problem.weight = {nullptr, a == DType::Float8E4M3 ? a : DType::Int8, k};
  problem.out = {nullptr, DType::BFloat16, n};
  return problem;
}

RowQuantization rows_of(std::int64_t rows, std::int64_t columns) {
  RowQuantization problem;
  problem.outer_count = rows, problem.columns = columns;
  problem.input_dtype = DType::BFloat16;
  problem.input.outer_stride = problem.codes.outer_stride = columns;
  return problem;
}

TEST(TileChoice, LlamaLayersGetTheMeasuredBestPlans) {
  const auto name = [](const Matmul& problem) {
    return to_string(problem, choose_matmul_plan(problem, kH100));
  };
  EXPECT_EQ(name(product(1, 28672, 4096)), "sm90 wgmma, int8 x int8, 16x64 tiles");
  EXPECT_GE(choose_matmul_plan(product(16, 1024, 4096), kH100).splits, 3);
  for (const std::int64_t n : {4096, 6144, 28672}) {
    EXPECT_EQ(name(product(4096, n, 4096)), "sm90 persistent wgmma, int8 x int8, 256x128 tiles");
  }
}

TEST(TileChoice, WhatTmaCannotAddressGoesToTheSm80Kernel) {
  EXPECT_EQ(choose_matmul_plan(product(5, 24, 2520), kH100).kernel, MatmulKernel::Sm80);
  EXPECT_EQ(choose_matmul_plan(product(5, 24, 0), kH100).kernel, MatmulKernel::Sm80);
  EXPECT_EQ(choose_matmul_plan(product(5, 24, 256, DType::Float32), kH100).kernel,
            MatmulKernel::Sm80);
  EXPECT_EQ(choose_matmul_plan(product(5, 24, 256), {108, false}).kernel, MatmulKernel::Sm80);
  EXPECT_EQ(choose_matmul_plan(product(4096, 4100, 256), kH100).kernel, MatmulKernel::Sm90Split);
}

void expect_launchable(const Matmul& problem, const Hardware& hardware) {
  const MatmulPlan plan = choose_matmul_plan(problem, hardware);
  SCOPED_TRACE(to_string(problem, plan));
  EXPECT_LE(shared_bytes(problem, plan), kSm90SharedBytes);
  EXPECT_GE(plan.stages, 2);  // a consumer holds one stage while it waits for the next
  EXPECT_LE(plan.stages, kSm90MaxStages);
  EXPECT_LE(plan.splits, ceil_div(problem.k, 128));
  EXPECT_LE(plan.tokens, problem.scales_vary_along_k() ? 128 : 256);
}

TEST(TileChoice, EveryHopperPlanCanLaunch) {
  for (const DType dtype : {DType::Int8, DType::Float8E4M3, DType::Float16}) {
    for (std::int64_t m = 1; m < 100000; m += 1 + m / 2) {
      for (const std::int64_t n : {8, 1000, 4096, 128256}) {
        for (const std::int64_t k : {16, 144, 4096, 65536}) {
          Matmul problem = product(m, n, k, dtype);
          expect_launchable(problem, kH100);
          expect_launchable(problem, {16, true});
          problem.a_scales.block_stride = dtype == DType::Float8E4M3 ? m : 0;
          expect_launchable(problem, kH100);
        }
      }
    }
  }
}

TEST(RowChoice, RegistersCoverTheRow) {
  for (const std::int64_t rows : {1, 100, 100000}) {
    for (std::int64_t columns = 8; columns <= 32768; columns += 8) {
      const RowPlan plan = choose_row_plan(rows_of(rows, columns), kH100);
      ASSERT_NE(plan.kernel, RowKernel::Strided) << columns;
      ASSERT_GE(plan.threads * plan.chunks_per_thread * kChunkColumns, columns);
      ASSERT_LE(plan.threads,
                plan.kernel == RowKernel::Short ? 32 : max_threads(plan.chunks_per_thread));
    }
  }
  EXPECT_EQ(choose_row_plan(rows_of(4, 32776), kH100).kernel, RowKernel::Strided);
  EXPECT_EQ(choose_row_plan(rows_of(4, 1027), kH100).kernel, RowKernel::Strided);
}

TEST(RowChoice, BlocksShareRowsOnlyWhenTheRowsShareASmoothingVector) {
  alignas(16) static const float factors[4] = {};
  RowQuantization problem = rows_of(40000, 5120);
  problem.smoothing.data = factors;
  EXPECT_LT(choose_row_plan(problem, kH100).teams, 40000);
  problem.smoothing.outer_stride = 5120;
  EXPECT_EQ(choose_row_plan(problem, kH100).teams, 40000);
  problem.smoothing.outer_stride = 0;
  problem.experts = {.ids = {factors, 1}, .count = 128, .smoothing_stride = 5120};
  EXPECT_EQ(choose_row_plan(problem, kH100).window_rows, kMaxWindowRows);
  problem.experts.count = kMaxQueueExperts + 1;
  EXPECT_EQ(choose_row_plan(problem, kH100).window_rows, 0);
  EXPECT_EQ(choose_row_plan(problem, kH100).teams, 40000);
}

}  // namespace
}  // namespace narrowbit::cuda
