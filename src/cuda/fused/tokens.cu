// Norms and activations.
#include "cuda/fused/row.cuh"

namespace narrowbit::cuda {
namespace {

// value = step(value, operand), unless the operand is absent.
template <class Row, class Step>
__device__ void apply(Row& row, const RowOperand& operand, TokenPlace place, Step step) {
  if (operand.data == nullptr) return;
  const void* source = operand.row(place);
#pragma unroll
  for (int i = 0; i < Row::kChunks; ++i) {
    ChunkValues terms;
    load_chunk(source, operand.dtype, row.chunk(i), terms);
#pragma unroll
    for (int j = 0; j < kChunkColumns; ++j) row.values[i][j] = step(row.values[i][j], terms[j]);
  }
}

template <class Row, class Term>
__device__ float mean_of(Row& row, int columns, Term term) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Row::kChunks; ++i) {
    float own = 0;
#pragma unroll
    for (int j = 0; j < kChunkColumns; ++j) own = term(row.values[i][j], own);
    if (row.owns(i)) sum += own;
  }
  return row.team.sum(sum) / static_cast<float>(columns);
}

template <class Row, class Step>
__device__ void transform(Row& row, Step step) {
#pragma unroll
  for (int i = 0; i < Row::kChunks; ++i) {
#pragma unroll
    for (int j = 0; j < kChunkColumns; ++j) row.values[i][j] = step(row.values[i][j]);
  }
}

template <class Format, int Chunks>
__global__ void __launch_bounds__(kMaxRowThreads)
    normalize(const __grid_constant__ Normalization problem) {
  const int columns = problem.out.columns;
  const TokenPlace place = place_of_block(problem.tokens);
  // In decoding, the weight comes from DRAM and would be awaited after the reduction.
  if (blockIdx.x == 0 && problem.weight.data != nullptr && threadIdx.x * 16 < columns) {
    const int bytes = problem.weight.dtype == DType::Float32 ? 64 : 32;
    ptx::prefetch_to_l2(static_cast<const char*>(problem.weight.data) + threadIdx.x * bytes);
  }
  start_pass(problem);

  BlockRow<Format, Chunks> row(columns);
  const auto times = [](float value, float factor) { return value * factor; };
  const auto plus = [](float value, float term) { return value + term; };
  Chunk<Format> inputs[Chunks];
#pragma unroll
  for (int i = 0; i < Chunks; ++i)
    inputs[i] = chunks_of<Format>(problem.input.row(place))[row.chunk(i)];
  if (problem.sum != nullptr) {
    const Chunk<Format>* branch = chunks_of<Format>(problem.branch.row(place));
    Chunk<Format> branches[Chunks];
#pragma unroll
    for (int i = 0; i < Chunks; ++i) branches[i] = Chunk<Format>::load_once(branch + row.chunk(i));
#pragma unroll
    for (int i = 0; i < Chunks; ++i) branches[i].decode(row.values[i]);
    apply(row, problem.gate, place, times);
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      ChunkValues sums;
      inputs[i].decode(sums);
#pragma unroll
      for (int j = 0; j < kChunkColumns; ++j) sums[j] += row.values[i][j];
      inputs[i] = Chunk<Format>::encode(sums);
      row.write(problem.sum, i, inputs[i]);
    }
  }
  if (problem.out.data == nullptr) return;

#pragma unroll
  for (int i = 0; i < Chunks; ++i) inputs[i].decode(row.values[i]);
  if (problem.kind == Norm::Layer) {
    const float mean = mean_of(row, columns, plus);
    transform(row, [&](float value) { return value - mean; });
  }
  const float variance =
      mean_of(row, columns, [](float value, float sum) { return fmaf(value, value, sum); });
  const float factor = rsqrtf(variance + problem.epsilon);
  transform(row, [&](float value) { return value * factor; });
  apply(row, problem.weight, place, times);
  apply(row, problem.bias, place, plus);
  apply(row, problem.scale, place, [](float value, float scale) { return value * (1 + scale); });
  apply(row, problem.shift, place, plus);
  row.finish(problem.out);
}

template <class Format, int Chunks>
__global__ void __launch_bounds__(kMaxRowThreads)
    activate(const __grid_constant__ Activating problem) {
  constexpr float kMinusLog2E = -1.442695041F;
  start_pass(problem);
  BlockRow<Format, Chunks> row(problem.out.columns);
  const TokenPlace place = place_of_block(problem.tokens);
  const int skipped = problem.prefix_columns / kChunkColumns;
  const bool is_gated = problem.times.data != nullptr;
  Chunk<Format> inputs[Chunks];
  Chunk<Format> factors[Chunks];
#pragma unroll
  for (int i = 0; i < Chunks; ++i) {
    const int own = row.chunk(i) - skipped;
    inputs[i] = Chunk<Format>::load_once(
        own < 0 ? chunks_of<Format>(problem.prefix.row(place)) + row.chunk(i)
                : chunks_of<Format>(problem.input.row(place)) + own);
    factors[i] = {};
    if (is_gated) {
      factors[i] =
          Chunk<Format>::load_once(chunks_of<Format>(problem.times.row(place)) + larger(own, 0));
    }
  }
  const float linear = problem.linear * kMinusLog2E;
  const float cubic = problem.cubic * kMinusLog2E;
#pragma unroll
  for (int i = 0; i < Chunks; ++i) {
    inputs[i].decode(row.values[i]);
    if (row.chunk(i) < skipped) continue;
#pragma unroll
    for (float& x : row.values[i]) {
      x = __fdividef(x, 1 + ptx::fast_exp2(x * fmaf(cubic * x, x, linear)));
    }
    if (!is_gated) continue;
    ChunkValues times;
    factors[i].decode(times);
#pragma unroll
    for (int j = 0; j < kChunkColumns; ++j) row.values[i][j] *= times[j];
  }
  row.finish(problem.out);
}

}  // namespace

void run(const Normalization& problem, Queue queue) {
  dispatch_rows(problem.out, queue,
                [&]<class Format, class Chunks>(Format, Chunks, LaunchShape shape) {
                  launch<normalize<Format, Chunks::value>>(shape, queue, problem);
                });
}

void run(const Activating& problem, Queue queue) {
  dispatch_rows(problem.out, queue,
                [&]<class Format, class Chunks>(Format, Chunks, LaunchShape shape) {
                  launch<activate<Format, Chunks::value>>(shape, queue, problem);
                });
}

}  // namespace narrowbit::cuda
