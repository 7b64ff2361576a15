// The rows that one team quantizes. All of them use the same smoothing vector.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/quantize/row_choice.hpp"

namespace narrowbit::cuda {

// Rows first, first + step, ... With experts there is at most one.
class StridedQueue {
 public:
  __device__ StridedQueue(const RowQuantization& problem, std::int64_t first, std::int64_t step)
      : first_(first), step_(step), end_(problem.active_rows()) {
    if (has(0)) expert_ = problem.expert(row(problem, 0));
    if (expert_ < 0) end_ = 0;
  }

  __device__ bool has(int position) const { return first_ + position * step_ < end_; }
  __device__ RowIndex row(const RowQuantization& problem, int position) const {
    return problem.index(first_ + position * step_);
  }
  __device__ std::int64_t expert() const { return expert_; }

 private:
  std::int64_t first_;
  std::int64_t step_;
  std::int64_t end_;
  std::int64_t expert_ = 0;
};

// A smoothing vector is twice the size of a 16-bit row, so reading one for each row would be bound
// by L2. Instead the blocks of one window of rows (blockIdx.y) each take one expert's rows, while
// the window's inputs stay in L2. A popular expert's rows are cut into several pieces.
class ExpertQueue {
 public:
  static constexpr int blocks_per_window(int experts, const RowPlan& plan) {
    return experts + plan.window_rows / plan.piece_rows;
  }

  __device__ ExpertQueue(const RowQuantization& problem, const RowPlan& plan) {
    __shared__ std::int16_t expert_of[kMaxWindowRows];
    __shared__ int row_counts[kMaxQueueExperts];
    __shared__ uint2 members[kMaxMembers];
    __shared__ Piece piece;
    __shared__ int member_count;
    const int experts = problem.experts.count;
    const unsigned first = blockIdx.y * plan.window_rows;
    const int rows = clamped<std::int64_t>(problem.active_rows() - first, 0, plan.window_rows);

    for (int i = threadIdx.x; i < experts; i += blockDim.x) row_counts[i] = 0;
    if (threadIdx.x == 0) piece = {-1, 0, 0}, member_count = 0;
    __syncthreads();
    count_rows(problem, first, rows, expert_of, row_counts);
    __syncthreads();
    if (threadIdx.x < kWarpSize) find_piece(row_counts, experts, rows, plan.piece_rows, piece);
    __syncthreads();
    for (int i = piece.begin + threadIdx.x; i < piece.end; i += blockDim.x) {
      if (expert_of[i] == piece.expert) members[atomicAdd(&member_count, 1)].x = first + i;
    }
    __syncthreads();
    members_ = members;
    count_ = member_count;
    expert_ = piece.expert;
    for (int i = threadIdx.x; i < count_; i += blockDim.x) {
      const RowIndex row = problem.index(members[i].x);
      members[i] = {static_cast<unsigned>(row.outer), static_cast<unsigned>(row.inner)};
    }
    __syncthreads();
  }

  __device__ bool has(int position) const { return position < count_; }
  __device__ RowIndex row(const RowQuantization& /*problem*/, int position) const {
    return {members_[position].x, members_[position].y};
  }
  __device__ std::int64_t expert() const { return expert_; }

 private:
  // An expert's rows within [begin, end) of the window.
  struct Piece {
    int expert;
    int begin;
    int end;
  };

  // One of p pieces has no more rows than its range, nor than all p together.
  static constexpr int kMaxMembers = 256;
  static_assert(kMaxMembers * kMaxMembers >= kMaxWindowRows * kMaxPieceRows);

  __device__ static void count_rows(const RowQuantization& problem, unsigned first, int rows,
                                    std::int16_t* expert_of, int* row_counts) {
    constexpr int kBatch = 8;  // loads in flight for each thread
    const ExpertChoice& experts = problem.experts;
    const std::int64_t stride =
        problem.inner_count == 1 ? experts.ids.outer_stride : experts.ids.inner_stride;
    for (int base = threadIdx.x; base < rows; base += kBatch * blockDim.x) {
      std::int64_t ids[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        ids[i] = experts.id_at((first + smaller<int>(base + i * blockDim.x, rows - 1)) * stride);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = base + i * blockDim.x;
        if (row >= rows) break;
        const int expert = expert_of[row] = experts.resolve(ids[i]);
        if (expert >= 0) atomicAdd(&row_counts[expert], 1);
      }
    }
  }

  // Numbers all pieces by a running sum over the experts, and keeps number blockIdx.x.
  __device__ static void find_piece(const int* row_counts, int experts, int rows, int piece_rows,
                                    Piece& piece) {
    int before = 0;
#pragma unroll 1
    for (int base = 0; base < experts; base += kWarpSize) {
      const int expert = base + threadIdx.x;
      const int pieces = expert < experts ? (row_counts[expert] + piece_rows - 1) / piece_rows : 0;
      int through = pieces;
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int lower = __shfl_up_sync(kWholeWarp, through, distance);
        if (threadIdx.x >= distance) through += lower;
      }
      const int part = static_cast<int>(blockIdx.x) - (before + through - pieces);
      if (part >= 0 && part < pieces) {
        piece = {expert, rows * part / pieces, rows * (part + 1) / pieces};
      }
      before += __shfl_sync(kWholeWarp, through, kWarpSize - 1);
    }
  }

  const uint2* members_;
  int count_;
  int expert_;
};

}  // namespace narrowbit::cuda
