// Times the plans around the one that the library would choose, as CSV. The constants in
// tile_choice.cpp and row_choice.cpp come from these sweeps.
//
//   plan_sweep linear int8|fp8|fp8-block|int8-weight|fp8-weight ROWS...
//   plan_sweep rows plain|smooth|experts COLUMNS ROWS...
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "cuda/matmul/kernels.hpp"
#include "cuda/matmul/tile_choice.hpp"
#include "cuda/quantize/row_choice.hpp"
#include "gpu_harness.hpp"
#include "ops/row_problems.hpp"

namespace narrowbit::benchmarks {
namespace {

using cuda::MatmulKernel;
using cuda::MatmulPlan;
using cuda::RowPlan;

// The first is the library's choice.
std::vector<MatmulPlan> matmul_plans(const Matmul& problem) {
  const MatmulPlan chosen = cuda::choose_matmul_plan(problem, cuda::hardware(0));
  std::vector<MatmulPlan> plans{chosen};
  const auto add = [&](const MatmulPlan& plan) {
    if (cuda::shared_bytes(problem, plan) > cuda::kSm90SharedBytes) return false;
    plans.push_back(plan);
    return true;
  };
  const int promotion = chosen.promotion_blocks;
  for (const auto& [channels, tokens] :
       {std::pair{64, 16}, {64, 32}, {64, 64}, {64, 128}, {128, 128}}) {
    const std::int64_t token_tiles = ceil_div(problem.m, tokens);
    if ((tokens > 16 && tokens >= 2 * problem.m) || token_tiles > (tokens < 64 ? 2 : 8)) continue;
    for (const int splits : {1, 2, 3, 4, 6, 8}) {
      const std::int64_t blocks = ceil_div(problem.n, channels) * token_tiles * splits;
      if (splits > 1 && (blocks > 450 || splits > problem.k / 128)) break;
      for (const int stages : {3, 4, 6, 8, 10}) {
        add({MatmulKernel::Sm90Split, channels, tokens, stages, splits, promotion});
      }
    }
  }
  for (const int tokens : {128, 192, 224, 256}) {
    if (problem.m <= 64 || (tokens > 128 && problem.scales_vary_along_k())) continue;
    MatmulPlan plan{MatmulKernel::Sm90Persistent, 128, tokens, 8, 1, promotion, 8};
    while (!add(plan)) --plan.stages;
  }
  return plans;
}

void sweep_linear(const std::string& scheme, const std::vector<std::int64_t>& row_counts,
                  cuda::Queue queue) {
  const DType code = scheme.starts_with("int8") ? DType::Int8 : DType::Float8E4M3;
  const bool weight_only = scheme.ends_with("-weight");
  const bool block = scheme.ends_with("-block");
  const Buffer weights = Buffer::random(512 * kMiB, code);
  const Buffer inputs = Buffer::random(512 * kMiB, DType::BFloat16);
  const Buffer weight_scales = Buffer::random(kMiB, DType::Float32);
  const Buffer codes(256 * kMiB), scales(16 * kMiB), out(1024 * kMiB);
  std::puts("scheme,m,n,k,chosen,kernel,channels,tokens,stages,splits,promotion,band,us");
  for (const std::int64_t m : row_counts) {
    for (const auto& shape : kShapes) {
      const std::int64_t n = shape[0], k = shape[1];
      Matmul problem;
      problem.m = m, problem.n = n, problem.k = k;
      problem.a = {codes.at(0), weight_only ? DType::BFloat16 : code, k};
      problem.weight = {weights.at(0), code, k};
      problem.out = {out.at(0), DType::BFloat16, n};
      problem.weight_scales = {weight_scales.at<float>(0), 1};
      if (block) problem.weight_scales = {weight_scales.at<float>(0), k / 128, 1, kBlockShift};
      if (!weight_only) problem.a_scales = {scales.at<float>(0), 1, block ? m : 0};
      const Matrix row_scales{scales.at(0), DType::Float32, 1, m};
      const std::vector<MatmulPlan> plans = matmul_plans(problem);
      for (const MatmulPlan& plan : plans) {
        const double us =
            time_graph(static_cast<cudaStream_t>(queue.stream), m > 512 ? 8 : 16, [&](int i) {
              const ops::SizedMatrix input{m, k, {inputs.slice(i, 2 * m * k), DType::BFloat16, k}};
              problem.weight.data = weights.slice(i, n * k);
              if (weight_only) {
                problem.a = input.matrix;
              } else if (block) {
                ops::run_groups(input, problem.a, row_scales, {}, {DeviceKind::Cuda},
                                {queue.stream});
              } else {
                cuda::run(ops::per_row_problem(input, problem.a, row_scales), queue);
              }
              cuda::run(problem, plan, queue);
            });
        std::printf("%s,%ld,%ld,%ld,%d,%d,%d,%d,%d,%d,%d,%d,%.2f\n", scheme.c_str(), m, n, k,
                    &plan == plans.data(), static_cast<int>(plan.kernel), plan.channels,
                    plan.tokens, plan.stages, plan.splits, plan.promotion_blocks, plan.band_tiles,
                    us);
      }
    }
  }
}

std::vector<RowPlan> row_plans(const RowQuantization& problem) {
  const cuda::Hardware hardware = cuda::hardware(0);
  std::vector<RowPlan> plans{cuda::choose_row_plan(problem, hardware)};
  for (const int chunks : {1, 2, 4, 8}) {
    const int threads = static_cast<int>(round_up(ceil_div(problem.columns / 8, chunks), 32));
    if (threads > cuda::max_threads(chunks)) continue;
    const RowPlan plan{cuda::RowKernel::Resident, chunks, threads, problem.rows()};
    plans.push_back(plan);
    if (problem.smoothing.data == nullptr || !cuda::can_stream(chunks)) continue;
    for (const int count : {1, 2, 3, 4, 6, 8, 12, 16}) {
      RowPlan shared = plan;
      if (problem.experts.ids.data == nullptr) {
        shared.teams =
            std::min<std::int64_t>(plan.teams, std::int64_t{count} * hardware.multiprocessors);
      } else {
        shared.window_rows = static_cast<int>(count * problem.experts.count);
        shared.piece_rows = 2 * count;
      }
      plans.push_back(shared);
    }
  }
  return plans;
}

void sweep_rows(const std::string& form, std::int64_t n,
                const std::vector<std::int64_t>& row_counts, cuda::Queue queue) {
  constexpr int kExperts = 128;
  const int topk = form == "experts" ? 5 : 1;
  const Buffer inputs = Buffer::random(1024 * kMiB, DType::BFloat16);
  const Buffer smoothing = Buffer::random(kExperts * n * sizeof(float), DType::Float32);
  const Buffer codes(1024 * kMiB), scales(4 * kMiB), ids(4 * kMiB);
  std::vector<std::int32_t> choices(kMiB);
  std::mt19937 generator(1);
  for (std::int32_t& choice : choices) choice = static_cast<std::int32_t>(generator() % kExperts);
  ids.write(choices.data(), 4 * kMiB);
  std::puts("form,m,n,chosen,chunks,threads,teams,window,us");
  for (const std::int64_t m : row_counts) {
    RowQuantization problem =
        ops::per_row_problem({m, n, {inputs.at(0), DType::BFloat16, n}},
                             {codes.at(0), DType::Int8, n}, {scales.at(0), DType::Float32, 1});
    if (form != "plain") problem.smoothing = {smoothing.at<float>(0)};
    if (topk > 1) {
      problem.inner_count = topk;
      problem.codes.inner_stride = m * n;
      problem.scales.inner_stride = m;
      problem.experts = {.ids = {ids.at(0), topk, 1}, .count = kExperts, .smoothing_stride = n};
    }
    const std::vector<RowPlan> plans = row_plans(problem);
    for (const RowPlan& plan : plans) {
      const int calls = m > 2048 ? 8 : 64;
      const double us = time_graph(static_cast<cudaStream_t>(queue.stream), calls, [&](int i) {
        problem.input.data = inputs.slice(i, 2 * m * n);
        problem.codes.data = codes.slice<std::uint8_t>(i, m * n * topk);
        cuda::run(problem, plan, queue);
      });
      std::printf("%s,%ld,%ld,%d,%d,%d,%ld,%d,%.2f\n", form.c_str(), m, n, &plan == plans.data(),
                  plan.chunks_per_thread, plan.threads, plan.teams, plan.window_rows, us);
    }
  }
}

}  // namespace
}  // namespace narrowbit::benchmarks

int main(int count, char** values) try {
  using namespace narrowbit::benchmarks;
  const std::vector<std::string> words(values + 1, values + count);
  if (words.size() < 3 || (words[0] != "linear" && words[0] != "rows")) {
    std::fputs("usage: plan_sweep linear SCHEME ROWS... | rows FORM COLUMNS ROWS...\n", stderr);
    return 2;
  }
  std::vector<std::int64_t> sizes;
  for (std::size_t i = 2; i < words.size(); ++i) sizes.push_back(std::stoll(words[i]));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream), "creating a stream");
  if (words[0] == "linear") {
    sweep_linear(words[1], sizes, {0, stream});
  } else {
    sweep_rows(words[1], sizes[0], {sizes.begin() + 1, sizes.end()}, {0, stream});
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
