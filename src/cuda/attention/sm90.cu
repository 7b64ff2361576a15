// Hopper's attention. One block stays on each multiprocessor. Each of its warpgroups takes a strip
// of 64 queries through the tiles that the producer warp loads, and they drift apart so that one's
// softmax overlaps the others' products.
#include "cuda/attention/kernels.hpp"
#include "cuda/attention/sm90_ring.cuh"
#include "cuda/attention/weights.cuh"
#include "cuda/format_dispatch.cuh"
#include "cuda/ptx/sm90_wgmma.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kWarpgroupSize = 4 * kWarpSize;

__device__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

template <int HeadSize, bool Masked>
class Strip {
 public:
  using Ring = AttentionRing<HeadSize>;

  __device__ Strip(const Attention& problem, const AttentionPlan& plan, Ring& ring,
                   const QueryBlock& block, int strip)
      : problem_(problem), plan_(plan), ring_(ring), block_(block), strip_(strip) {}

  __device__ void run(typename Ring::Tiles::Cursor& stage) {
    const int first_query = strip_ * kStripQueries;
    const bool has_queries = uniform(block_.queries) > first_query;
    const int end = uniform(block_.end_tile);
    const int seen =
        has_queries ? smaller(uniform(block_.tiles_seen_before(first_query + kStripQueries)), end)
                    : 0;
    const int whole = uniform(block_.tiles_whole_from(first_query));
    if (has_queries) load_queries();

    // A tile is awaited during the product before it.
    int tile = uniform(block_.first_tile);
    if (tile < end) ring_.tile_handover.await_filled(stage);
    const auto await_next = [&] {
      if (tile + 1 < end) ring_.tile_handover.await_filled(stage.next());
    };
    const auto skip = [&] { ring_.tile_handover.release(stage), await_next(); };
    for (; tile < seen; ++tile, stage = stage.next()) {
      const TileCover cover =
          Masked ? TileCover(uniform(int(block_.cover(strip_, tile)))) : TileCover::Open;
      if (cover == TileCover::Hidden) {
        skip();
        continue;
      }
      if (cover == TileCover::Mixed) MaskReader(problem_, block_, tile).prefetch();
      float decays[2];
      Fp8Weights weights;
      weigh(stage.slot, tile, tile < whole, cover == TileCover::Mixed, weights, decays);
      add_values(stage, weights, decays, await_next);
    }
#pragma unroll 1
    for (; tile < end; ++tile, stage = stage.next()) skip();
    if (has_queries) with_format(problem_.out.dtype, [&](auto format) { write(format); });
  }

 private:
  __device__ void load_queries() {
    ptx::sync_threads(1 + strip_, kWarpgroupSize);  // the strip before has no readers left
    quantize_queries<HeadSize>(problem_, plan_, block_, ring_.queries[strip_],
                               softmax_.query_scales);
    ptx::prefetch_to_l1(plan_.value_scales + block_.statistics +
                        smaller<int>(ptx::fresh_thread_index() % kWarpSize * kChunkChannels,
                                     plan_.statistics_channels - 1));
    ptx::publish_to_tma();
    ptx::sync_threads(1 + strip_, kWarpgroupSize);
  }

  __device__ void weigh(unsigned stage, int tile, bool is_whole, bool is_mixed, Fp8Weights& weights,
                        float (&decays)[2]) {
    const auto queries =
        ptx::SharedTile::in_cells(ring_.queries[strip_], kQueryColumnBytes, 8 * kCellBytes);
    const auto keys = ptx::SharedTile::in_cells(ring_.keys[stage], kKeyColumnBytes, 8 * kCellBytes);
    std::int32_t sums[kLaneScores];
    const float key_scale = *reinterpret_cast<const float*>(
        reinterpret_cast<const char*>(ring_.key_scales[stage]) + scale_offset_);
    ptx::begin_wgmmas();
#pragma unroll
    for (int step = 0; step < HeadSize / 32; ++step)
      ptx::wgmma(Int8{}, sums, queries.moved(2 * step * kQueryColumnBytes),
                 keys.moved(2 * step * kKeyColumnBytes), step > 0);
    ptx::commit_wgmmas();
    const auto terms = softmax_.terms(key_scale, weight_totals_, is_whole & !is_mixed);
    ptx::await_wgmmas<0>();
    ptx::pin(sums);
    softmax_.weigh(problem_, block_, tile, is_mixed, terms, sums, decays, weights);
  }

  template <int Count>
  __device__ static void multiply(float (&sums)[Count], const Fp8Weights& weights,
                                  const char* values) {
    const auto tile = ptx::SharedTile::in_cells(values, kValueCellBytes, kValueRowGroupBytes);
#pragma unroll
    for (int step = 0; step < kTileKeys / 32; ++step)
      ptx::wgmma(Fp8{}, sums, weights.steps[step], tile.moved(2 * step * kValueCellBytes),
                 step > 0);
  }

  // The tensor cores keep only about 14 bits of an fp8 sum, so each tile starts a fresh one.
  template <class Meanwhile>
  __device__ void add_values(typename Ring::Tiles::Cursor stage, Fp8Weights& weights,
                             const float (&decays)[2], Meanwhile meanwhile) {
    constexpr int kPassChannels = smaller(HeadSize, 128);
    constexpr int kPassSums = kPassChannels / 2;
#pragma unroll
    for (int first = 0; first < HeadSize; first += kPassChannels) {
      const bool is_last = first + kPassChannels == HeadSize;
      float fresh[kPassSums + (Ring::kOnesFollowValues ? 4 : 0)];
      float apart[4];
#pragma unroll
      for (auto& step : weights.steps) ptx::pin(step);
      ptx::begin_wgmmas();
      multiply(fresh, weights, ring_.values[stage.slot] + first * kTileKeys);
      if (!Ring::kOnesFollowValues && is_last) multiply(apart, weights, ring_.ones);
      ptx::commit_wgmmas();
      if (is_last) meanwhile();
      ptx::await_wgmmas<0>();
      ptx::pin(fresh);
      if (is_last) ring_.tile_handover.release(stage);
#pragma unroll
      for (int i = 0; i < kPassSums; ++i)
        totals_[first / 2 + i] = fmaf(totals_[first / 2 + i], decays[i / 2 % 2], fresh[i]);
      if (!is_last) continue;
      if constexpr (!Ring::kOnesFollowValues) ptx::pin(apart);
      const float* added = Ring::kOnesFollowValues ? fresh + kPassSums : apart;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        weight_totals_[half] = fmaf(weight_totals_[half], decays[half], added[2 * half]);
    }
  }

  template <class Format>
  __device__ void write(Format) const {
    using Storage = typename Format::Storage;
    constexpr int kRuns = HeadSize / kValueRun;
    const HeadTensor& out = problem_.out;
    const int first_channel = quad_lane() * kChunkChannels;
    const int channels = problem_.value_channels - first_channel;
    Chunk<Float32> scales[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float* source = plan_.value_scales + block_.statistics + first_channel;
      scales[run] = *reinterpret_cast<const Chunk<Float32>*>(
          source + (run * kValueRun < channels ? run * kValueRun : 0));
    }
    Chunk<Format> chunks[kRuns];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor =
          finish_row(problem_, plan_, block_, half, weight_totals_[half], softmax_.exponent(half));
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        float values[kChunkChannels];
        scales[run].decode(values);
#pragma unroll
        for (int c = 0; c < kChunkChannels; ++c)
          values[c] *= totals_[16 * run + score_index(half, c)] * factor;
        chunks[run] = Chunk<Format>::encode(values);
      }
      Storage* target = static_cast<Storage*>(out.data) +
                        out.offset(block_.batch, block_.head, block_.first_query + own_query(half),
                                   first_channel);
      store_runs(chunks, target, out, problem_.value_channels,
                 own_query(half) < block_.queries ? channels : 0);
    }
  }

  const Attention& problem_;
  const AttentionPlan& plan_;
  Ring& ring_;
  const QueryBlock& block_;
  int strip_;
  // Through a shuffle, or the compiler reads the thread's index again for every tile.
  unsigned scale_offset_ = __shfl_xor_sync(kWholeWarp, quad_lane() * 4, 4);
  Softmax softmax_;
  float totals_[HeadSize / 2] = {};
  float weight_totals_[2] = {};
};

constexpr int block_threads(int head_size) { return (sm90_strips(head_size) + 1) * kWarpgroupSize; }

template <int HeadSize, bool Masked>
__global__ void __launch_bounds__(block_threads(HeadSize), 1)
    sm90_attention(const __grid_constant__ Attention problem,
                   const __grid_constant__ AttentionPlan plan) {
  using Ring = AttentionRing<HeadSize>;
  extern __shared__ __align__(1024) char shared_memory[];
  // Through a shuffle, or the compiler works the address out again for every tile.
  Ring& ring = *static_cast<Ring*>(
      __cvta_shared_to_generic(static_cast<unsigned>(uniform(ptx::shared_address(shared_memory)))));
  const int warp = warp_index();
  ring.init();
  touch_parameters(problem), touch_parameters(plan);
  admit_next_kernel();
  await_previous_kernel();

  if (warp >= Ring::kConsumerWarps) {
    ptx::give_up_registers<Ring::kStrips == 3 ? 32 : 40>();
    if (warp == Ring::kConsumerWarps) ring.produce(problem, plan);
  } else {
    ptx::take_registers<Ring::kStrips == 3 ? 160 : 232>();
    typename Ring::Tiles::Cursor stage;
    for (typename Ring::Blocks::Cursor place;;
         ring.block_handover.release(place), place = place.next()) {
      ring.block_handover.await_filled(place);
      const QueryBlock& block = ring.blocks[place.slot];
      if (uniform(block.queries) == 0) break;
      Strip<HeadSize, Masked>(problem, plan, ring, block, warp / 4).run(stage);
    }
  }
}

template <int HeadSize>
void launch_for(const Attention& problem, const AttentionPlan& plan, Queue queue) {
  const unsigned grid =
      smaller<unsigned>(checked_grid(plan.blocks), hardware(queue.device).multiprocessors);
  const LaunchShape shape{grid, block_threads(HeadSize), sizeof(AttentionRing<HeadSize>)};
  if (plan.covers != nullptr)
    return launch<sm90_attention<HeadSize, true>>(shape, queue, problem, plan);
  launch<sm90_attention<HeadSize, false>>(shape, queue, problem, plan);
}

}  // namespace

void run_sm90_attention(const Attention& problem, const AttentionPlan& plan, Queue queue) {
  if (plan.head_size == 64) return launch_for<64>(problem, plan, queue);
  if (plan.head_size == 256) return launch_for<256>(problem, plan, queue);
  launch_for<128>(problem, plan, queue);
}

}  // namespace narrowbit::cuda
