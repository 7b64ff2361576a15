// Which kernel quantizes a set of rows, and in what shape. Plain C++.
#pragma once

#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/hardware.hpp"
#include "problems/row_quantization.hpp"

namespace narrowbit::cuda {

inline constexpr int kChunkColumns = 8;  // one 16-byte load of a 16-bit input
// What the expert queue's shared memory holds.
inline constexpr int kMaxWindowRows = 2048;
inline constexpr int kMaxPieceRows = 32;
inline constexpr int kMaxQueueExperts = 1024;

enum class RowKernel : std::uint8_t {
  Strided,   // any layout and length; reads a row twice, the second time from cache
  Short,     // a few lanes hold a row in registers
  Resident,  // a block holds a row in registers, and fetches its next one meanwhile
};

struct RowPlan {
  RowKernel kernel = RowKernel::Strided;
  int chunks_per_thread = 0;
  int threads = 0;  // for each row
  std::int64_t teams = 0;
  // If not 0, blocks share out each window of this many rows by expert: see ExpertQueue.
  int window_rows = 0;
  int piece_rows = 0;
};

// Whether a block may take several rows. One chunk is for few rows, and eight leave no registers
// for the next row.
NARROWBIT_INLINE constexpr bool can_stream(int chunks_per_thread) {
  return chunks_per_thread == 2 || chunks_per_thread == 4;
}

constexpr int max_threads(int chunks_per_thread) {
  return chunks_per_thread == 1 ? 1024 : chunks_per_thread == 2 ? 768 : 512;
}

RowPlan choose_row_plan(const RowQuantization& problem, const Hardware& hardware);
void run(const RowQuantization& problem, const RowPlan& plan, Queue queue);

}  // namespace narrowbit::cuda
