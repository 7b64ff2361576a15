// Hopper's 4-bit product: the split kernel, with weights decoded in registers 64 at a time while
// the MMAs of the previous 64 run.
#include <iterator>
#include <stdexcept>
#include <utility>

#include "cuda/matmul/four_bit_decoder.cuh"
#include "cuda/matmul/kernels.hpp"
#include "cuda/matmul/sm90_split.cuh"
#include "cuda/ptx/mma.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kStageChunks = kStageDepth / kChunkDepth;

// wgmma takes K in order, so lane t of a quad needs byte t of every word, while ldmatrix gives it
// word t. A product with a matrix of zeros and kEntryBytes moves the bytes across the lanes, and
// makes addresses of them too.
class EntryFinder {
 public:
  __device__ explicit EntryFinder(std::uint32_t first_entry) {
    const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const bool has_word = lane % 4 == 2 * step + lane / 4 % 2;
      selectors_[step] = ptx::kept(has_word ? kEntryBytes << 8 * (lane / 8) : 0);
    }
    // Any lane's copy of the table will do. Equal values would be copied before each product.
#pragma unroll
    for (int i = 0; i < 4; ++i) starts_[i] = ptx::kept(first_entry ^ 4 * i);
  }

  // For one half of a chunk: two entries of row g, then two of row g + 8.
  __device__ void find(std::uint32_t top, std::uint32_t bottom, int step,
                       std::uint32_t (&entries)[4]) const {
    ptx::mma_bytes(entries, top, bottom, selectors_[step], starts_);
  }

 private:
  std::uint32_t selectors_[2];
  std::uint32_t starts_[4];
};

template <class Half, bool ZeroPoints>
class FourBitProduct {
 public:
  using Sum = float;
  static constexpr StageShape kStage = kFourBitStage;

  __device__ FourBitProduct(const Matmul& problem, const ConsumerStart& start)
      : decoder_(problem, *reinterpret_cast<DecodeTables*>(start.tables)),
        finder_(decoder_.first_entry()),
        consumers_(start.consumers),
        first_row_(start.tile_channel + start.warp_row),
        first_chunk_(start.block * kStageChunks) {
    decoder_.copy_nested_table(consumers_);
    decoder_.fetch_window(first_row_, first_chunk_);
    decoder_.build_pairs(consumers_);
    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned row = start.warp_row + lane % 16;
    read_at_ = ptx::kept(row * kStage.weight_bytes + (lane / 16 ^ row / 2 % 4) * 16);  // swizzled
  }

  template <class Ring, int Count>
  __device__ void multiply(Ring& ring, int /*warpgroup*/, int blocks, const MatmulPlan&,
                           Sum (&sums)[Count]) {
    ptx::await_copies<0>();
    ptx::sync_threads(1, consumers_);
    std::uint32_t fragments[2][4][4];
    int running = -1;
    ptx::pin(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < blocks * kStageChunks; chunk += kStageChunks) {
      if ((chunk & (decoder_.window_chunks() - 1)) == 0) {
        decoder_.enter_window();
        decoder_.fetch_window(first_row_, first_chunk_ + chunk + decoder_.window_chunks());
      }
      ring.await_filled();
      std::uint32_t words[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        ptx::load_matrices(ptx::shared_address(ring.weights()) + (read_at_ ^ half * 32),
                           words[half]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        decode_two_chunks(words[half], chunk + 2 * half, fragments[half]);
        start_half_stage<Half>(ring, half, fragments[half], sums);
        if (half == 0 && running >= 0) ring.release(running);
      }
      running = ring.advance();
    }
    ptx::await_wgmmas<0>();
    ptx::pin(sums);
    ring.release(running);
  }

 private:
  __device__ void decode_two_chunks(const std::uint32_t (&words)[4], int first_chunk,
                                    std::uint32_t (&fragments)[4][4]) const {
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      const auto factors = decoder_.factors(first_chunk + chunk);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        std::uint32_t entries[4];
        finder_.find(words[2 * chunk], words[2 * chunk + 1], step, entries);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          fragments[2 * chunk + step][i % 2 * 2 + i / 2] =
              decoder_.decode(entries[i], i / 2, factors);
      }
    }
  }

  FourBitDecoder<Half, ZeroPoints> decoder_;
  EntryFinder finder_;
  int consumers_;
  int first_row_;
  int first_chunk_;
  std::uint32_t read_at_;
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
