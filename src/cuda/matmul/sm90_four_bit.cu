// Hopper's 4-bit product: the split kernel, with weights decoded in registers.
#include <iterator>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "cuda/matmul/four_bit_decoder.cuh"
#include "cuda/matmul/kernels.hpp"
#include "cuda/matmul/sm90_decoding_loop.cuh"
#include "cuda/matmul/sm90_split.cuh"
#include "cuda/ptx/mma.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kStageChunks = kStageDepth / kChunkDepth;

// Where a chunk of a row lies in a stage's swizzled weights.
__device__ unsigned chunk_offset(unsigned row, unsigned chunk) {
  return row * kFourBitStage.weight_bytes + (chunk ^ row / 2 % 4) * 16;
}

// wgmma takes K in order, so lane t of a quad needs byte t of every word. Each finder turns those
// bytes of half a stage into the addresses of their entries in the table.

// With few tokens shared memory is the limit, and ldmatrix reads it best, but gives lane t word t.
// A product with a matrix of zeros and kEntryBytes moves the bytes across the lanes.
class MmaFinder {
 public:
  __device__ MmaFinder(std::uint32_t first_entry, int warp_row) {
    const unsigned lane = threadIdx.x % kWarpSize;
    read_at_ = ptx::kept(chunk_offset(warp_row + lane % 16, lane / 16));
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const bool has_word = lane % 4 == 2 * step + lane / 4 % 2;
      selectors_[step] = ptx::kept(has_word ? kEntryBytes << 8 * (lane / 8) : 0);
    }
    // Any lane's copy of the table will do. Equal values would be copied before each product.
#pragma unroll
    for (int i = 0; i < 4; ++i) starts_[i] = ptx::kept(first_entry ^ 4 * i);
  }

  __device__ void find(const char* codes, int half, HalfStage& entries) const {
    std::uint32_t words[4];
    ptx::load_matrices(ptx::shared_address(codes) + (read_at_ ^ half * 32), words);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      std::uint32_t by_row[4];
      ptx::mma_bytes(by_row, words[step / 2 * 2], words[step / 2 * 2 + 1], selectors_[step % 2],
                     starts_);
#pragma unroll
      for (int i = 0; i < 4; ++i) entries[step][i % 2 * 2 + i / 2] = by_row[i];
    }
  }

 private:
  std::uint32_t read_at_;
  std::uint32_t selectors_[2];
  std::uint32_t starts_[4];
};

// With many tokens that product would queue behind the wgmmas, so each lane reads whole chunks.
class BroadcastFinder {
 public:
  __device__ BroadcastFinder(std::uint32_t first_entry, int warp_row)
      : read_at_(chunk_offset(warp_row + threadIdx.x % kWarpSize / 4, 0)),
        selector_(kEntryBytes << 8 * (threadIdx.x % 4)),
        first_entry_(first_entry) {}

  __device__ void find(const char* codes, int half, HalfStage& entries) const {
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
#pragma unroll
      for (int bottom = 0; bottom < 2; ++bottom) {
        const char* rows = codes + 8 * bottom * kFourBitStage.weight_bytes;
        const auto read =
            *reinterpret_cast<const uint4*>(rows + (read_at_ ^ (2 * half + chunk) * 16));
        const std::uint32_t words[] = {read.x, read.y, read.z, read.w};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          entries[2 * chunk + i / 2][i % 2 * 2 + bottom] =
              __dp4a(words[i], selector_, first_entry_);
      }
    }
  }

 private:
  std::uint32_t read_at_;
  std::uint32_t selector_;
  std::uint32_t first_entry_;
};

template <class Half, bool ZeroPoints>
class FourBitProduct {
 public:
  using Sum = float;
  static constexpr StageShape kStage = kFourBitStage;

  __device__ FourBitProduct(const Matmul& problem, const ConsumerStart& start)
      : decoder_(problem, *reinterpret_cast<DecodeTables*>(start.tables)), start_(start) {
    decoder_.copy_nested_table(start.consumers);
    fetch_window(0);
    decoder_.build_pairs(start.consumers);
  }

  template <class Ring, int Count>
  __device__ void multiply(Ring& ring, int /*warpgroup*/, int blocks, const MatmulPlan&,
                           Sum (&sums)[Count]) {
    using Finder = std::conditional_t<(Ring::kTokens < 64), MmaFinder, BroadcastFinder>;
    const Finder finder(decoder_.first_entry(), start_.warp_row);
    ptx::await_copies<0>();
    ptx::sync_threads(1, start_.consumers);
    decoder_.with_unit_chunks([&]<int UnitChunks>(std::integral_constant<int, UnitChunks>) {
      constexpr unsigned kWindowStages = kWindowUnits * UnitChunks / kStageChunks;
      const auto turn_window = [&](unsigned block) {
        if (block % kWindowStages == 0)
          decoder_.enter_window(), fetch_window(block + kWindowStages);
      };
      Factors factors;
      const auto decode = [&](unsigned block, int half, HalfStage& weights) {
        HalfStage entries;
        finder.find(ring.weights(), half, entries);
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          const int chunk = 2 * half + step / 2;
          if (step % 2 == 0 && chunk % UnitChunks == 0)
            factors = decoder_.factors(block * (kStageChunks / UnitChunks) + chunk / UnitChunks);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            weights[step][i] = decoder_.decode(entries[step][i], i % 2, factors);
        }
      };
      multiply_decoded<Half>(ring, blocks, sums, turn_window, decode);
    });
  }

 private:
  __device__ void fetch_window(int block) {
    decoder_.fetch_window(start_.tile_channel + start_.warp_row,
                          (start_.block + block) * kStageChunks);
  }

  FourBitDecoder<Half, ZeroPoints> decoder_;
  ConsumerStart start_;
};

template <class Operands, std::size_t... Tile>
bool launch_any(const Matmul& problem, const MatmulPlan& plan, Queue queue,
                std::index_sequence<Tile...>) {
  constexpr auto& kTiles = kSm90FourBitTiles;
  return (
      launch_if_planned<Operands, kTiles[Tile].channels, kTiles[Tile].tokens, kTiles[Tile].crews>(
          problem, plan, queue) ||
      ...);
}

}  // namespace

void run_sm90_four_bit(const Matmul& problem, const MatmulPlan& plan, Queue queue) {
  dispatch_decoder(problem, [&]<class Half, class ZeroPoints>(Half, ZeroPoints) {
    using Operands = FourBitProduct<Half, ZeroPoints::value>;
    if (!launch_any<Operands>(problem, plan, queue,
                              std::make_index_sequence<std::size(kSm90FourBitTiles)>{}))
      throw std::logic_error("no kernel for " + to_string(problem, plan));
  });
}

}  // namespace narrowbit::cuda
