#include "cuda/quantize/row_choice.hpp"

#include <bit>

namespace narrowbit::cuda {
namespace {

template <class T>
bool has_aligned_chunks(const Rows<T>& rows, int element_bytes, std::int64_t other_stride = 0) {
  const std::int64_t alignment = smaller(16, kChunkColumns * element_bytes);
  const std::int64_t strides = rows.outer_stride | rows.inner_stride | other_stride;
  return rows.column_stride == 1 && reinterpret_cast<std::uintptr_t>(rows.data) % alignment == 0 &&
         strides * element_bytes % alignment == 0;
}

bool fits_in_registers(const RowQuantization& problem) {
  constexpr std::int64_t kLongestRow = std::int64_t{8} * max_threads(8) * kChunkColumns;
  return problem.columns > 0 && problem.columns <= kLongestRow &&
         problem.columns % kChunkColumns == 0 && problem.rows() <= INT32_MAX &&
         has_aligned_chunks(problem.input, element_bytes(problem.input_dtype)) &&
         has_aligned_chunks(problem.codes, 1) &&
         (problem.smoothing.data == nullptr ||
          has_aligned_chunks(problem.smoothing, sizeof(float), problem.experts.smoothing_stride));
}

// Sorting pays once an expert has a few rows and the GPU is full anyway.
void share_by_expert(RowPlan& plan, const RowQuantization& problem, std::int64_t resident_blocks) {
  const ExpertChoice& experts = problem.experts;
  const bool ids_are_flat =
      problem.inner_count == 1 ||
      experts.ids.outer_stride == problem.inner_count * experts.ids.inner_stride;
  if (!ids_are_flat || experts.count < 1 || experts.count > kMaxQueueExperts) return;
  const std::int64_t rows_per_block =
      smaller<std::int64_t>(problem.rows() / larger(2 * resident_blocks, experts.count), 16);
  if (rows_per_block < 3) return;
  plan.window_rows =
      static_cast<int>(smaller<std::int64_t>(rows_per_block * experts.count, kMaxWindowRows));
  plan.piece_rows = static_cast<int>(2 * rows_per_block);
}

}  // namespace

RowPlan choose_row_plan(const RowQuantization& problem, const Hardware& hardware) {
  const std::int64_t rows = problem.rows();
  if (!fits_in_registers(problem)) {
    const auto threads = clamped<std::int64_t>(round_up(problem.columns / 4, 32), 32, 512);
    return {RowKernel::Strided, 0, static_cast<int>(threads),
            smaller<std::int64_t>(rows, INT32_MAX)};
  }
  const auto chunks = static_cast<unsigned>(problem.columns / kChunkColumns);
  if (chunks <= 64) {
    return {RowKernel::Short, 2, static_cast<int>(std::bit_ceil((chunks + 1) / 2)), rows};
  }
  // Few rows want the lowest latency, so the most threads. Many want the least overhead a value.
  int per_thread = rows <= hardware.multiprocessors ? 1 : chunks < 256 ? 2 : 4;
  while (ceil_div(chunks, per_thread) > max_threads(per_thread)) per_thread *= 2;
  RowPlan plan{RowKernel::Resident, per_thread,
               static_cast<int>(round_up(ceil_div(chunks, per_thread), 32)), rows};
  if (per_thread > kMaxStreamingChunks || problem.smoothing.data == nullptr) return plan;

  // A block that takes several rows reads their smoothing vector once.
  const std::int64_t resident_blocks =
      std::int64_t{hardware.multiprocessors} * (max_threads(per_thread) / plan.threads);
  if (problem.experts.ids.data != nullptr) {
    share_by_expert(plan, problem, resident_blocks);
  } else if (problem.smoothing.outer_stride == 0 && problem.smoothing.inner_stride == 0) {
    plan.teams = smaller(rows, resident_blocks);
  }
  return plan;
}

}  // namespace narrowbit::cuda
