// Times the plans for 4-bit weights, as CSV, with each one's error against the fp32 kernel. The
// rules in four_bit_choice.cpp come from this sweep.
//
//   four_bit_sweep nf4|int4 ROWS...
#include <cmath>
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "cuda/matmul/four_bit_choice.hpp"
#include "cuda/matmul/kernels.hpp"
#include "gpu_harness.hpp"

namespace narrowbit::benchmarks {
namespace {

using cuda::MatmulKernel;
using cuda::MatmulPlan;

void add_sliced_plans(const Matmul& problem, std::vector<MatmulPlan>& plans) {
  const std::int64_t slices = ceil_div(problem.k, cuda::kSliceDepth);
  for (const int resident : {1, 2}) {
    const std::int64_t turns = ceil_div(slices, cuda::kSlicedMaxWarps / resident);
    MatmulPlan plan{MatmulKernel::FourBitSliced, cuda::kSlicedChannels, problem.m <= 8 ? 8 : 16};
    plan.splits = static_cast<int>(ceil_div(slices, turns));
    plan.resident_blocks = resident;
    plans.push_back(plan);
  }
}

void add_split_plans(const Matmul& problem, std::vector<MatmulPlan>& plans) {
  const auto most_parts =
      static_cast<int>(smaller<std::int64_t>(cuda::kSm90MaxSplits, problem.k / cuda::kStageDepth));
  for (const auto& [channels, tokens, crews] : cuda::kSm90FourBitTiles) {
    const std::int64_t token_tiles = ceil_div(problem.m, tokens);
    if ((tokens > 16 && tokens >= 2 * problem.m) || (token_tiles > 1 && tokens < 64)) continue;
    for (int splits = 1; splits * crews <= most_parts; ++splits) {
      if (splits > 1 && ceil_div(problem.n, channels) * token_tiles * splits > 460) break;
      for (const int stages : {2, 3, 4}) {
        MatmulPlan plan{MatmulKernel::Sm90Split, channels, tokens, stages, splits};
        plan.crews = crews;
        if (cuda::shared_bytes(problem, plan) <= cuda::kSm90SharedBytes) plans.push_back(plan);
      }
    }
  }
}

// The first is the library's choice.
std::vector<MatmulPlan> plans_for(const Matmul& problem) {
  std::vector<MatmulPlan> plans{cuda::choose_four_bit_plan(problem, cuda::hardware(0))};
  if (problem.m <= 32) add_sliced_plans(problem, plans);
  add_split_plans(problem, plans);
  return plans;
}

double relative_error(const Matmul& problem, const Matrix& expected, cuda::Queue queue) {
  static const Buffer totals(2 * sizeof(double));
  double sums[2] = {};
  totals.write(sums, sizeof sums);
  cuda::run(SquaredError{problem.m, problem.n, problem.out, expected, totals.at<double>(0)}, queue);
  check(cudaMemcpy(sums, totals.at(0), sizeof sums, cudaMemcpyDefault), "reading an error");
  return std::sqrt(sums[0] / sums[1]);
}

void sweep(FourBitFormat format, const std::vector<std::int64_t>& row_counts, cuda::Queue queue) {
  const bool nested = format == FourBitFormat::Nf4;
  const Buffer codes = Buffer::random(1024 * kMiB, DType::Int8);
  const Buffer scales = Buffer::random(64 * kMiB, DType::BFloat16);
  const Buffer nested_values = Buffer::random(4 * kMiB, DType::Float32);
  const Buffer inputs = Buffer::random(512 * kMiB, DType::BFloat16);
  const Buffer out(256 * kMiB), expected(256 * kMiB);
  auto* stream = static_cast<cudaStream_t>(queue.stream);
  std::puts("m,n,k,chosen,kernel,channels,tokens,stages,splits,crews,resident,us,error");
  for (const std::int64_t m : row_counts) {
    for (const auto& shape : kShapes) {
      const std::int64_t n = shape[0], k = shape[1];
      Matmul problem;
      problem.m = m, problem.n = n, problem.k = k;
      FourBitValues& values = problem.four_bit;
      values.format = format, values.table = code_values(format);
      values.block_shift = nested ? 6 : 7, values.nested_shift = 8;
      values.scale_dtype = nested ? DType::UInt8 : DType::BFloat16;
      values.nested_table = values.nested_offset = nested_values.at<float>(0);
      const auto use_copy = [&](int i) {
        problem.a = {inputs.slice(i, 2 * m * k), DType::BFloat16, k};
        problem.weight = {codes.slice(i, n * k / 2), DType::UInt8, k / 2};
        values.codes = codes.slice<std::uint8_t>(i, n * k / 2);
        values.scales = scales.slice(i, n * k / 64);
        values.nested_scales = nested_values.slice<float>(i, n * k / 4096);
      };
      // Enough copies of a large weight to pass through L2 twice.
      const int calls = m > 256 ? 4 : n * k < 32 << 20 ? 24 : 8;
      const Matrix reference{expected.at(0), DType::BFloat16, n};
      use_copy(calls - 1);
      problem.out = reference;
      cuda::run(problem, {MatmulKernel::FourBitGeneral}, queue);
      problem.out.data = out.at(0);
      const std::vector<MatmulPlan> plans = plans_for(problem);
      for (const MatmulPlan& plan : plans) {
        check(cudaMemsetAsync(out.at(0), 0xFF, 2 * m * n, stream), "poisoning the output");
        const double us = time_graph(stream, calls, [&](int i) {
          use_copy(i);
          cuda::run(problem, plan, queue);
        });
        std::printf("%ld,%ld,%ld,%d,%d,%d,%d,%d,%d,%d,%d,%.2f,%.4f\n", m, n, k,
                    static_cast<int>(&plan == plans.data()), static_cast<int>(plan.kernel),
                    plan.channels, plan.tokens, plan.stages, plan.splits, plan.crews,
                    plan.resident_blocks, us, relative_error(problem, reference, queue));
      }
      std::fflush(stdout);
    }
  }
}

}  // namespace
}  // namespace narrowbit::benchmarks

int main(int count, char** values) try {
  using namespace narrowbit;
  const std::vector<std::string> words(values + 1, values + count);
  if (words.size() < 2 || (words[0] != "nf4" && words[0] != "int4")) {
    std::fputs("usage: four_bit_sweep nf4|int4 ROWS...\n", stderr);
    return 2;
  }
  std::vector<std::int64_t> rows;
  for (std::size_t i = 1; i < words.size(); ++i) rows.push_back(std::stoll(words[i]));
  cudaStream_t stream = nullptr;
  cuda::check(cudaStreamCreate(&stream), "creating a stream");
  benchmarks::sweep(words[0] == "nf4" ? FourBitFormat::Nf4 : FourBitFormat::Int4, rows,
                    {0, stream});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
