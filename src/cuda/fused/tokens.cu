// Norms and activations.
#include "cuda/format_dispatch.cuh"
#include "cuda/fused/activation.cuh"
#include "cuda/fused/row.cuh"

namespace narrowbit::cuda {
namespace {

// A thread's part of a row, in fp32.
template <class Format, int Chunks>
class Unpacked {
 public:
  __device__ Unpacked(BlockRow<Format, Chunks>& row, const Chunk<Format> (&chunks)[Chunks])
      : row_(row) {
#pragma unroll
    for (int i = 0; i < Chunks; ++i) chunks[i].decode(values_[i]);
  }

  // value = step(value, term)
  template <class Source, class Step>
  __device__ void combine(Source chunk_at, Step step) {
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      ChunkValues terms;
      chunk_at(i).decode(terms);
#pragma unroll
      for (int j = 0; j < kChunkColumns; ++j) values_[i][j] = step(values_[i][j], terms[j]);
    }
  }

  // The same, unless the operand is absent.
  template <class Step>
  __device__ void apply(const RowOperand& operand, TokenPlace place, Step step) {
    if (operand.data == nullptr) return;
    const void* source = operand.row(place);
    with_format(operand.dtype, [&]<class Stored>(Stored) {
      combine([&](int i) { return chunks_of<Stored>(source)[row_.chunk(i)]; }, step);
    });
  }

  template <class Step>
  __device__ void transform(Step step) {
#pragma unroll
    for (auto& chunk : values_) {
#pragma unroll
      for (float& value : chunk) value = step(value);
    }
  }

  template <class Term>
  __device__ float row_sum(Term term) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      float own = 0;
#pragma unroll
      for (const float value : values_[i]) own = term(value, own);
      if (row_.owns(i)) sum += own;
    }
    return row_.team.sum(sum);
  }

  __device__ void round_into_row() {
#pragma unroll
    for (int i = 0; i < Chunks; ++i) row_.chunks[i] = Chunk<Format>::encode(values_[i]);
  }

 private:
  BlockRow<Format, Chunks>& row_;
  ChunkValues values_[Chunks];
};

template <class Format, int Chunks>
__global__ void __launch_bounds__(kMaxRowThreads)
    normalize(const __grid_constant__ Normalization problem) {
  const int columns = problem.out.columns;
  BlockRow<Format, Chunks> row(columns);
  const TokenPlace place = place_of(row.index(), problem.tokens);
  // In decoding, the weight comes from DRAM and would be awaited after the reduction.
  if (blockIdx.x == 0 && problem.weight.data != nullptr && threadIdx.x * 16 < columns) {
    const int bytes = problem.weight.dtype == DType::Float32 ? 64 : 32;
    ptx::prefetch_to_l2(static_cast<const char*>(problem.weight.data) + threadIdx.x * bytes);
  }
  start_pass(problem);

  const auto times = [](float value, float factor) { return value * factor; };
  const auto plus = [](float value, float term) { return value + term; };
#pragma unroll
  for (int i = 0; i < Chunks; ++i)
    row.chunks[i] = chunks_of<Format>(problem.input.row(place))[row.chunk(i)];
  if (problem.sum != nullptr) {
    const Chunk<Format>* branch = chunks_of<Format>(problem.branch.row(place));
    Chunk<Format> branches[Chunks];
#pragma unroll
    for (int i = 0; i < Chunks; ++i) branches[i] = Chunk<Format>::load_once(branch + row.chunk(i));
    Unpacked sum(row, branches);
    sum.apply(problem.gate, place, times);
    sum.combine([&](int i) { return row.chunks[i]; }, plus);
    sum.round_into_row();
#pragma unroll
    for (int i = 0; i < Chunks; ++i) row.write(problem.sum, i, row.chunks[i]);
  }
  if (problem.out.data == nullptr) return;

  Unpacked x(row, row.chunks);
  if (problem.kind == Norm::Layer) {
    const float mean = x.row_sum(plus) / static_cast<float>(columns);
    x.transform([&](float value) { return value - mean; });
  }
  const float squares = x.row_sum([](float value, float sum) { return fmaf(value, value, sum); });
  const float factor = rsqrtf(squares / static_cast<float>(columns) + problem.epsilon);
  x.transform([&](float value) { return value * factor; });
  x.apply(problem.weight, place, times);
  x.apply(problem.bias, place, plus);
  x.apply(problem.scale, place, [](float value, float scale) { return fmaf(value, scale, value); });
  x.apply(problem.shift, place, plus);
  x.round_into_row();
  row.finish(problem.out);
}

template <class Format, int Chunks, bool IsGated>
__global__ void __launch_bounds__(kMaxRowThreads)
    activate(const __grid_constant__ Activating problem) {
  BlockRow<Format, Chunks> row(problem.out.columns);
  const TokenPlace place = place_of(row.index(), problem.tokens);
  const int skipped = problem.prefix_columns / kChunkColumns;
  const Chunk<Format>* prefix = chunks_of<Format>(problem.prefix.row(place));
  const Chunk<Format>* input = chunks_of<Format>(problem.input.row(place)) - skipped;
  const Chunk<Format>* times = chunks_of<Format>(problem.times.row(place));
  start_pass(problem);

  Chunk<Format> factors[Chunks];
#pragma unroll
  for (int i = 0; i < Chunks; ++i) {
    const int chunk = row.chunk(i);
    row.chunks[i] = Chunk<Format>::load_once((chunk < skipped ? prefix : input) + chunk);
    if constexpr (IsGated)
      factors[i] = Chunk<Format>::load_once(times + larger(chunk - skipped, 0));
  }
  const ActivationCurve curve(problem);
#pragma unroll
  for (int i = 0; i < Chunks; ++i) {
    if (row.chunk(i) < skipped) continue;
    ChunkValues values;
    row.chunks[i].decode(values);
#pragma unroll
    for (float& x : values) x = curve(x);
    if constexpr (IsGated) {
      ChunkValues gates;
      factors[i].decode(gates);
#pragma unroll
      for (int j = 0; j < kChunkColumns; ++j) values[j] *= gates[j];
    }
    row.chunks[i] = Chunk<Format>::encode(values);
  }
  row.finish(problem.out);
}

template <bool IsGated>
void launch_activate(const Activating& problem, Queue queue) {
  dispatch_rows<!IsGated>(problem.out, queue,
                          [&]<class Format, class Chunks>(Format, Chunks, LaunchShape shape) {
                            launch<activate<Format, Chunks::value, IsGated>>(shape, queue, problem);
                          });
}

}  // namespace

void run(const Normalization& problem, Queue queue) {
  dispatch_rows(problem.out, queue,
                [&]<class Format, class Chunks>(Format, Chunks, LaunchShape shape) {
                  launch<normalize<Format, Chunks::value>>(shape, queue, problem);
                });
}

void run(const Activating& problem, Queue queue) {
  problem.times.data != nullptr ? launch_activate<true>(problem, queue)
                                : launch_activate<false>(problem, queue);
}

}  // namespace narrowbit::cuda
