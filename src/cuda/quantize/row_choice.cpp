#include "cuda/quantize/row_choice.hpp"

#include <bit>

namespace narrowbit::cuda {
namespace {

constexpr int kMaxWindows = 65535;  // the limit of gridDim.y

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

// Sorting pays only when each block still gets a dozen rows, and there are blocks for two waves.
bool share_by_expert(RowPlan& plan, const RowQuantization& problem, std::int64_t resident_blocks) {
  const ExpertChoice& experts = problem.experts;
  const bool ids_are_flat =
      problem.inner_count == 1 ||
      experts.ids.outer_stride == problem.inner_count * experts.ids.inner_stride;
  if (!ids_are_flat || experts.count < 1 || experts.count > kMaxQueueExperts) return false;
  const std::int64_t rows_per_block = smaller<std::int64_t>(
      problem.rows() / larger(2 * resident_blocks, experts.count), kMaxPieceRows / 2);
  const std::int64_t window_rows =
      smaller<std::int64_t>(rows_per_block * experts.count, kMaxWindowRows);
  if (rows_per_block < 12 || ceil_div(problem.rows(), window_rows) > kMaxWindows) return false;
  plan.window_rows = static_cast<int>(window_rows);
  plan.piece_rows = static_cast<int>(2 * rows_per_block);
  return true;
}

RowPlan resident_plan(std::int64_t rows, std::int64_t chunks, int per_thread) {
  while (ceil_div(chunks, per_thread) > max_threads(per_thread)) per_thread *= 2;
  return {RowKernel::Resident, per_thread,
          static_cast<int>(round_up(ceil_div(chunks, per_thread), 32)), rows};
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
  // With a multiprocessor for each row, more threads cut latency. Otherwise they only add overhead.
  const bool few_rows = rows <= hardware.multiprocessors;
  RowPlan plan = resident_plan(rows, chunks, few_rows ? (rows > 16 ? 1 : 2) : chunks < 256 ? 2 : 4);
  if (few_rows || !can_stream(plan.chunks_per_thread) || problem.smoothing.data == nullptr)
    return plan;

  // A block that takes several rows reads their smoothing vector once.
  const std::int64_t resident_blocks =
      std::int64_t{hardware.multiprocessors} * (max_threads(plan.chunks_per_thread) / plan.threads);
  if (problem.experts.ids.data != nullptr) {
    if (share_by_expert(plan, problem, resident_blocks)) return plan;
  } else if (problem.smoothing.outer_stride == 0 && problem.smoothing.inner_stride == 0) {
    plan.teams = smaller(rows, resident_blocks);
    return plan;
  }
  // One row for each block: the widest threads keep the most rows in flight.
  return rows > resident_blocks && chunks >= 512 ? resident_plan(rows, chunks, 8) : plan;
}

}  // namespace narrowbit::cuda
