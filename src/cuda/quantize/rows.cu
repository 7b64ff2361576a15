// The row quantizers.
#include <bit>

#include "cuda/chunk.cuh"
#include "cuda/quantize/row_coding.cuh"
#include "cuda/quantize/row_queues.cuh"
#include "cuda/teams.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kShortRowThreads = 128;

// Admitting the next kernel any sooner would let a whole chain of them take up the multiprocessors.
__device__ void start(const RowQuantization& problem) {
  touch_parameters(problem);
  await_previous_kernel();
  admit_next_kernel();
}

__global__ void __launch_bounds__(512)
    quantize_strided(const __grid_constant__ RowQuantization problem) {
  start(problem);
  BlockTeam team;
  const std::int64_t rows = problem.active_rows();
  for (std::int64_t number = team.id(); number < rows; number += team.count()) {
    const RowIndex index = problem.index(number);
    const std::int64_t expert = problem.expert(index);
    if (expert < 0) continue;
    const RowInMemory row{problem, index, problem.smoothing_row(index, expert)};
    PartialRange range;
#pragma unroll 4
    for (std::int64_t column = team.rank(); column < problem.columns; column += team.size()) {
      const float value = row.value(column);
      range.add_magnitude(value);
      range.add_bounds(value);
    }
    const Coding coding = problem.coding(index, range.reduce(problem, team));
    if (team.rank() == 0) problem.store_scale(index, coding);
    row.encode(coding, team);
  }
}

// One pass over each row of `queue`. Unless it `Streams`, the queue has one row at most.
template <class Format, int Chunks, bool Smooths, bool Streams, class Team, class RowQueue>
__device__ __forceinline__ void quantize_queue(const RowQuantization& problem, Team team,
                                               const RowQueue& queue) {
  const int chunk_count = problem.columns / kChunkColumns;
  // A thread past the row's end repeats the last chunk, which cannot change the range.
  const auto chunk_at = [&](int i) {
    return smaller(team.rank() + i * team.size(), chunk_count - 1);
  };

  Chunk<Format> fetched[Chunks];
  const auto fetch = [&](RowIndex row) {
    const auto* chunks = reinterpret_cast<const Chunk<Format>*>(
        static_cast<const typename Format::Storage*>(problem.input.data) +
        problem.input.offset(row));
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      // A smoothed row may be read again, for another expert.
      fetched[i] = Smooths ? chunks[chunk_at(i)] : Chunk<Format>::load_once(chunks + chunk_at(i));
    }
  };
  RowIndex next = queue.row(problem, 0);
  fetch(next);

  const float* smoothing = Smooths ? problem.smoothing_row(next, queue.expert()) : nullptr;
  Chunk<Float32> factors[Chunks];
  if constexpr (Smooths) {
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      factors[i] = reinterpret_cast<const Chunk<Float32>*>(smoothing)[chunk_at(i)];
    }
  }

  for (int position = 1, more = true; more; ++position) {
    const RowIndex row = next;
    float values[Chunks][kChunkColumns];
    PartialRange partial;
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      fetched[i].decode(values[i]);
      PartialRange chunk;  // a short chain of maxima for each chunk, not one long one
#pragma unroll
      for (int j = 0; j < kChunkColumns; ++j) {
        if constexpr (Smooths) values[i][j] *= float_from_bits(factors[i].words[j]);
        chunk.add_magnitude(values[i][j]);
      }
      partial.add_magnitude(chunk.amax);
    }
    more = Streams && queue.has(position);
    if (more) fetch(next = queue.row(problem, position));
    if (problem.source == ScaleSource::Asymmetric) {
#pragma unroll
      for (const auto& chunk : values) {
#pragma unroll
        for (const float value : chunk) partial.add_bounds(value);
      }
    }

    const RowRange range = partial.reduce(problem, team);
    const Coding coding = problem.coding(row, range);
    if (can_encode_in_registers(problem, coding, range.amax)) {
      uint2 codes[Chunks];
      encode_in_registers(problem, coding, values, codes);
      auto* out = reinterpret_cast<uint2*>(problem.codes.data + problem.codes.offset(row));
#pragma unroll
      for (int i = 0; i < Chunks; ++i) {
        const int chunk = team.rank() + i * team.size();
        if (chunk < chunk_count) out[chunk] = codes[i];
      }
    } else {
      RowInMemory{problem, row, smoothing}.encode(coding, team);
    }
    if (team.rank() == 0) problem.store_scale(row, coding);
  }
}

// The usual options get a copy of the code in which they are constants, and which is half as long.
template <class Format, int Chunks, bool Smooths, bool Streams, class Team, class RowQueue>
__device__ void quantize_in_registers(const RowQuantization& problem, Team team,
                                      const RowQueue& queue) {
  if (!queue.has(0)) return;
  if (problem.source == ScaleSource::Symmetric && !problem.truncates && !problem.interleaved &&
      !problem.formula.power_of_two && problem.code_dtype != DType::Float8E4M3Fnuz) {
    RowQuantization usual = problem;
    usual.source = ScaleSource::Symmetric;
    usual.truncates = usual.interleaved = usual.formula.power_of_two = false;
    usual.code_dtype = problem.code_dtype == DType::Int8 ? DType::Int8 : DType::Float8E4M3;
    usual.zero_points = nullptr;
    quantize_queue<Format, Chunks, Smooths, Streams>(usual, team, queue);
  } else {
    quantize_queue<Format, Chunks, Smooths, Streams>(problem, team, queue);
  }
}

template <class Format, bool Smooths>
__global__ void __launch_bounds__(kShortRowThreads)
    quantize_short(const __grid_constant__ RowQuantization problem, int team_shift) {
  start(problem);
  const LaneTeam team(team_shift);
  quantize_in_registers<Format, 2, Smooths, false>(problem, team,
                                                   StridedQueue(problem, team.id(), team.count()));
}

template <class Format, int Chunks, bool Smooths>
__global__ void __launch_bounds__(max_threads(Chunks))
    quantize_resident(const __grid_constant__ RowQuantization problem) {
  start(problem);
  const BlockTeam team;
  quantize_in_registers<Format, Chunks, Smooths, Smooths && can_stream(Chunks)>(
      problem, team, StridedQueue(problem, team.id(), team.count()));
}

template <class Format, int Chunks>
__global__ void __launch_bounds__(max_threads(Chunks))
    quantize_by_expert(const __grid_constant__ RowQuantization problem, const RowPlan plan) {
  start(problem);
  quantize_in_registers<Format, Chunks, true, true>(problem, BlockTeam(),
                                                    ExpertQueue(problem, plan));
}

template <class Format, int Chunks, bool Smooths>
void launch_resident(const RowQuantization& problem, const RowPlan& plan, Queue queue) {
  if constexpr (Smooths && can_stream(Chunks)) {
    if (plan.window_rows != 0) {
      const dim3 grid(ExpertQueue::blocks_per_window(problem.experts.count, plan),
                      ceil_div(problem.rows(), plan.window_rows));
      return launch<quantize_by_expert<Format, Chunks>>({grid, plan.threads}, queue, problem, plan);
    }
  }
  launch<quantize_resident<Format, Chunks, Smooths>>({dim3(plan.teams), plan.threads}, queue,
                                                     problem);
}

template <class Format, bool Smooths>
void launch_in_registers(const RowQuantization& problem, const RowPlan& plan, Queue queue) {
  if (plan.kernel == RowKernel::Short) {
    const dim3 grid(ceil_div(plan.teams * plan.threads, kShortRowThreads));
    return launch<quantize_short<Format, Smooths>>({grid, kShortRowThreads}, queue, problem,
                                                   std::countr_zero<unsigned>(plan.threads));
  }
  switch (plan.chunks_per_thread) {
    case 1:
      return launch_resident<Format, 1, Smooths>(problem, plan, queue);
    case 2:
      return launch_resident<Format, 2, Smooths>(problem, plan, queue);
    case 4:
      return launch_resident<Format, 4, Smooths>(problem, plan, queue);
    default:
      return launch_resident<Format, 8, Smooths>(problem, plan, queue);
  }
}

}  // namespace

void run(const RowQuantization& problem, const RowPlan& plan, Queue queue) {
  if (plan.kernel == RowKernel::Strided) {
    return launch<quantize_strided>({dim3(plan.teams), plan.threads}, queue, problem);
  }
  dispatch_float(problem.input_dtype, [&]<class Format>(Format) {
    if (problem.smoothing.data != nullptr) {
      launch_in_registers<Format, true>(problem, plan, queue);
    } else {
      launch_in_registers<Format, false>(problem, plan, queue);
    }
  });
}

void run(const RowQuantization& problem, Queue queue) {
  run(problem, choose_row_plan(problem, hardware(queue.device)), queue);
}

}  // namespace narrowbit::cuda
