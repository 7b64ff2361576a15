// Attention on other GPUs: int8 scores, and 16-bit weights times the values as they are. Each warp
// has 16 queries. Keys load during the product with the values, and values during that with keys.
#include "cuda/attention/kernels.hpp"
#include "cuda/attention/softmax.cuh"
#include "cuda/attention/tile_layout.cuh"
#include "cuda/attention/weights.cuh"
#include "cuda/format_dispatch.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kQueries = kSm80Strips * kStripQueries;
constexpr int kThreads = kQueries / 16 * kWarpSize;

template <int HeadSize>
struct Tiles {
  // Wider values would not fit in every GPU's shared memory, so two blocks share them out.
  static constexpr int kValueChannels = smaller(HeadSize, 128);
  static constexpr int kValueChunks = kValueChannels / kChunkChannels;

  __device__ uint4* value_chunk(int row, int chunk) { return &values[row][chunk ^ row % 8]; }

  char queries[kSm80Strips][HeadSize * kStripQueries];
  char keys[HeadSize * kTileKeys];
  uint4 values[kTileKeys][kValueChunks];  // in the keys' order of rows
};

template <class Half, int HeadSize>
class Sm80Block {
 public:
  using Shared = Tiles<HeadSize>;

  __device__ Sm80Block(const Attention& problem, const AttentionPlan& plan, const QueryBlock& block,
                       Shared& shared)
      : problem_(problem), plan_(plan), block_(block), shared_(shared) {}

  __device__ void run() {
    const int strip = warp_index() / 4;
    const int first_query = warp_index() * 16;
    const int seen = first_query < block_.queries ? block_.tiles_seen_before(first_query + 16) : 0;
    const int whole = block_.tiles_whole_from(first_query);
    load_keys(block_.first_tile);
    quantize_queries<HeadSize>(problem_, plan_, block_, shared_.queries[strip],
                               softmax_.query_scales);

    for (int tile = block_.first_tile; tile < block_.end_tile; ++tile) {
      TileCover cover = tile < seen ? TileCover::Open : TileCover::Hidden;
      if (tile < seen && block_.covers != nullptr) cover = block_.cover(strip, tile);
      const float key_scale =
          plan_.key_scales[(block_.first_slot + tile) * kTileScales + quad_lane()];
      await_tile();
      load_values(tile);
      std::int32_t sums[kLaneScores] = {};
      if (cover != TileCover::Hidden) multiply_keys(shared_.queries[strip], sums);
      await_tile();
      load_keys(tile + 1);
      if (cover == TileCover::Hidden) continue;

      float decays[2];
      HalfWeights<Half> weights;
      const auto terms = softmax_.terms(key_scale, {weight_totals_[0], weight_totals_[2]},
                                        tile < whole && cover == TileCover::Open);
      softmax_.weigh(problem_, block_, tile, cover == TileCover::Mixed, terms, sums, decays,
                     weights);
      add_values(weights, decays);
    }
    with_format(problem_.out.dtype, [&](auto format) { write(format); });
  }

 private:
  __device__ static int first_channel() { return blockIdx.y * Shared::kValueChannels; }

  __device__ static void await_tile() {
    ptx::commit_copies();
    ptx::await_copies<0>();
    __syncthreads();
  }

  __device__ void load_keys(int tile) {
    if (tile >= block_.end_tile) return;
    const std::uint8_t* source = plan_.tile(block_.first_slot + tile);
    for (int offset = threadIdx.x * 16; offset < plan_.key_bytes(); offset += kThreads * 16)
      ptx::copy_16_bytes(shared_.keys + offset, source + offset);
  }

  // A value that no query sees may be NaN, which a weight of 0 would not remove.
  __device__ void load_values(int tile) {
    const HeadTensor& value = problem_.value;
    const unsigned key_head =
        block_.head / static_cast<unsigned>(problem_.query_heads / problem_.key_heads);
    const TileUse* use =
        plan_.uses == nullptr
            ? nullptr
            : plan_.uses + first_use(problem_, plan_, block_.batch, key_head) + tile;
    const int chunk = threadIdx.x % Shared::kValueChunks;
    const int channel = first_channel() + chunk * kChunkChannels;
    const std::int64_t first =
        value.offset(block_.batch, key_head, block_.first_key + tile * kTileKeys, channel);
    const bool copies =
        value.dtype != DType::Float32 && moves_in_chunks(value, problem_.value_channels, 2);
#pragma unroll 1
    for (int key = threadIdx.x / Shared::kValueChunks; key < kTileKeys;
         key += kThreads / Shared::kValueChunks) {
      const bool is_used = tile * kTileKeys + key < block_.keys &&
                           (use == nullptr || (use->values[key / 32] >> key % 32 & 1) != 0);
      const int count = is_used ? problem_.value_channels - channel : 0;
      const std::int64_t offset = first + key * value.token_stride;
      uint4* target = shared_.value_chunk(row_of_key(key), chunk);
      if (copies && count > 0) {
        ptx::copy_16_bytes(target, static_cast<const std::uint16_t*>(value.data) + offset);
      } else if (value.dtype == DType::Float32) {
        float values[kChunkChannels];
        gather_chunk<Float32>(static_cast<const float*>(value.data) + offset, value.channel_stride,
                              count)
            .decode(values);
        *reinterpret_cast<Chunk<Half>*>(target) = Chunk<Half>::encode(values);
      } else {
        *reinterpret_cast<Chunk<Half>*>(target) = gather_chunk<Half>(
            static_cast<const std::uint16_t*>(value.data) + offset, value.channel_stride, count);
      }
    }
  }

  __device__ void multiply_keys(const char* strip, std::int32_t (&sums)[kLaneScores]) const {
    const int lane = threadIdx.x % kWarpSize;
    const std::uint32_t queries = ptx::shared_address(strip) + lane / 16 * kQueryColumnBytes +
                                  (threadIdx.x / kWarpSize % 4 * 16 + lane % 16) * kCellBytes;
    const std::uint32_t keys = ptx::shared_address(shared_.keys) + lane / 8 % 2 * kKeyColumnBytes +
                               (lane / 16 * 8 + lane % 8) * kCellBytes;
    auto& fragments = reinterpret_cast<std::int32_t(&)[kTileKeys / 8][4]>(sums);
#pragma unroll
    for (int step = 0; step < HeadSize / 32; ++step) {
      if (32 * step >= problem_.channels) break;
      std::uint32_t a[4];
      ptx::load_matrices(queries + 2 * step * kQueryColumnBytes, a);
#pragma unroll
      for (int j = 0; j < kTileKeys / 8; j += 2) {
        std::uint32_t b[4];
        ptx::load_matrices(keys + 2 * step * kKeyColumnBytes + 8 * j * kCellBytes, b);
        ptx::mma(Int8{}, fragments[j], a, b[0], b[1]);
        ptx::mma(Int8{}, fragments[j + 1], a, b[2], b[3]);
      }
    }
  }

  __device__ void add_values(const HalfWeights<Half>& weights, const float (&decays)[2]) {
    const int lane = threadIdx.x % kWarpSize;
    const std::uint32_t ones = ptx::pack_pair<Half>(1, 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weight_totals_[i] *= decays[i / 2];
#pragma unroll
      for (float(&fragment)[4] : totals_) fragment[i] *= decays[i / 2];
    }
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      ptx::mma(Half{}, weight_totals_, weights.steps[step], ones, ones);
#pragma unroll
      for (int chunk = 0; chunk < Shared::kValueChunks; chunk += 2) {
        std::uint32_t b[4];
        ptx::load_transposed(ptx::shared_address(shared_.value_chunk(lane % 16, chunk + lane / 16) +
                                                 16 * step * Shared::kValueChunks),
                             b);
        ptx::mma(Half{}, totals_[chunk], weights.steps[step], b[0], b[1]);
        ptx::mma(Half{}, totals_[chunk + 1], weights.steps[step], b[2], b[3]);
      }
    }
  }

  template <class Format>
  __device__ void write(Format) const {
    const HeadTensor& out = problem_.out;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = finish_row(problem_, plan_, block_, half, weight_totals_[2 * half],
                                      softmax_.exponent(half));
      if (own_query(half) >= block_.queries) continue;
      const int channel = first_channel() + 2 * quad_lane();
      auto* target =
          static_cast<typename Format::Storage*>(out.data) +
          out.offset(block_.batch, block_.head, block_.first_query + own_query(half), channel);
#pragma unroll
      for (int i = 0; i < 2 * Shared::kValueChunks; ++i) {
        const int step = i / 2 * kChunkChannels + i % 2;
        if (channel + step < problem_.value_channels)
          target[step * out.channel_stride] =
              Format::encode(totals_[i / 2][2 * half + i % 2] * factor);
      }
    }
  }

  const Attention& problem_;
  const AttentionPlan& plan_;
  const QueryBlock& block_;
  Shared& shared_;
  Softmax softmax_;
  float totals_[Shared::kValueChunks][4] = {};
  float weight_totals_[4] = {};
};

template <class Half, int HeadSize>
__global__ void __launch_bounds__(kThreads, 1)
    sm80_attention(const __grid_constant__ Attention problem,
                   const __grid_constant__ AttentionPlan plan) {
  extern __shared__ __align__(128) char shared_memory[];
  await_previous_kernel();
  const QueryBlock block = find_block<kQueries>(problem, plan, blockIdx.x);
  if (block.queries <= 0) return;
  Sm80Block<Half, HeadSize>(problem, plan, block,
                            *reinterpret_cast<Tiles<HeadSize>*>(shared_memory))
      .run();
}

template <class Half, int HeadSize>
void launch_for(const Attention& problem, const AttentionPlan& plan, Queue queue) {
  const dim3 grid(checked_grid(plan.blocks),
                  ceil_div(problem.value_channels, Tiles<HeadSize>::kValueChannels));
  launch<sm80_attention<Half, HeadSize>>({grid, kThreads, sizeof(Tiles<HeadSize>)}, queue, problem,
                                         plan);
}

}  // namespace

void run_sm80_attention(const Attention& problem, const AttentionPlan& plan, Queue queue) {
  dispatch_half(problem.value.dtype, [&]<class Half>(Half) {
    if (plan.head_size == 64) return launch_for<Half, 64>(problem, plan, queue);
    if (plan.head_size == 128) return launch_for<Half, 128>(problem, plan, queue);
    launch_for<Half, 256>(problem, plan, queue);
  });
}

}  // namespace narrowbit::cuda
