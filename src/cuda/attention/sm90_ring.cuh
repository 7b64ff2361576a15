// The shared memory of Hopper's attention, and the warp that keeps it filled.
#pragma once

#include "cuda/attention/queries.cuh"
#include "cuda/attention/tile_layout.cuh"
#include "cuda/ptx/load.cuh"
#include "cuda/ptx/sm90_tma.cuh"

namespace narrowbit::cuda {

// One producer and all consumer threads pass `Size` slots round.
template <int Size>
struct Handover {
  struct Cursor {
    unsigned slot = 0;
    unsigned phase = 0;

    __device__ Cursor next() const {
      return slot + 1 == Size ? Cursor{0, phase ^ 1} : Cursor{slot + 1, phase};
    }
  };

  __device__ void init(int consumers) {
    for (int slot = 0; slot < Size; ++slot) filled[slot].init(1), drained[slot].init(consumers);
  }
  __device__ void await_drained(Cursor cursor) {
    drained[cursor.slot].wait(cursor.phase ^ 1);
    __syncwarp();  // a lane that fell a phase behind would wait for ever
  }
  __device__ void await_filled(Cursor cursor) { filled[cursor.slot].wait(cursor.phase); }
  __device__ void release(Cursor cursor) { drained[cursor.slot].arrive(); }

  ptx::Barrier filled[Size];
  ptx::Barrier drained[Size];
};

template <int HeadSize>
struct AttentionRing {
  static constexpr int kStrips = sm90_strips(HeadSize);
  static constexpr int kConsumerWarps = 4 * kStrips;
  static constexpr int kStages = HeadSize == 256 ? 3 : 6;
  // Eight more channels of values are all 1, so that the tensor cores also add up the weights, as
  // they were rounded. Where there is room they follow each stage's values, to share their wgmmas.
  static constexpr bool kOnesFollowValues = HeadSize <= 128;
  using Tiles = Handover<kStages>;
  using Blocks = Handover<2>;

  char keys[kStages][HeadSize * kTileKeys];
  char values[kStages][HeadSize * kTileKeys + (kOnesFollowValues ? kValueRowGroupBytes : 0)];
  char queries[kStrips][HeadSize * kStripQueries];
  char ones[kValueRowGroupBytes];
  float key_scales[kStages][kTileScales];
  QueryBlock blocks[2];  // one with no queries ends the work
  Tiles tile_handover;
  Blocks block_handover;

  // The whole block calls this.
  __device__ void init() {
    if (threadIdx.x == 0)
      tile_handover.init(kConsumerWarps * kWarpSize),
          block_handover.init(kConsumerWarps * kWarpSize), ptx::Barrier::publish();
    if (threadIdx.x < kValueRowGroupBytes / 4) {
      for (int stage = 0; stage < kStages; ++stage) {
        char* target = kOnesFollowValues ? values[stage] + HeadSize * kTileKeys : ones;
        reinterpret_cast<std::uint32_t*>(target)[threadIdx.x] = 0x01010101U * Fp8::encode(1);
      }
    }
    ptx::publish_to_tma();
    __syncthreads();
  }

  // Takes blocks until none is left. Channels that the workspace lacks keep what the stage held:
  // the queries are 0 there, and no output is written.
  __device__ void produce(const Attention& problem, const AttentionPlan& plan) {
    const bool leads = threadIdx.x % kWarpSize == 0;
    typename Tiles::Cursor stage;
    typename Blocks::Cursor place;
    const auto hand_over = [&](const QueryBlock& block) {
      block_handover.await_drained(place);
      if (leads) blocks[place.slot] = block, block_handover.filled[place.slot].arrive();
      place = place.next();
    };
    for (unsigned number = blockIdx.x; number < plan.blocks;) {
      const QueryBlock block = find_block<kStrips * kStripQueries>(problem, plan, number);
      if (block.queries > 0) prefetch_queries(problem, block), hand_over(block);
      for (int tile = block.first_tile; tile < block.end_tile; ++tile, stage = stage.next()) {
        tile_handover.await_drained(stage);
        if (leads) fill(stage.slot, plan, block.first_slot + tile);
      }
      if (leads) number = gridDim.x + atomicAdd(&plan.counters->taken_blocks, 1);
      number = __shfl_sync(kWholeWarp, number, 0);
    }
    hand_over({});
  }

 private:
  __device__ void fill(int stage, const AttentionPlan& plan, std::int64_t slot) {
    ptx::Barrier& landed = tile_handover.filled[stage];
    landed.arrive_expecting(plan.key_bytes() + plan.value_bytes() + sizeof key_scales[0]);
    ptx::load_bytes(keys[stage], plan.tile(slot), plan.key_bytes(), landed);
    ptx::load_bytes(values[stage], plan.tile(slot) + plan.key_bytes(), plan.value_bytes(), landed);
    ptx::load_bytes(key_scales[stage], plan.key_scales + slot * kTileScales, sizeof key_scales[0],
                    landed);
  }

  __device__ static void prefetch_queries(const Attention& problem, const QueryBlock& block) {
    const HeadTensor& query = problem.query;
    const int bytes = query.dtype == DType::Float32 ? 4 : 2;
#pragma unroll 1
    for (int row = threadIdx.x % kWarpSize; row < block.queries; row += kWarpSize) {
#pragma unroll 1
      for (int channel = 0; channel < problem.channels; channel += 128 / bytes) {
        ptx::prefetch_to_l2(
            static_cast<const char*>(query.data) +
            query.offset(block.batch, block.head, block.first_query + row, channel) * bytes);
      }
    }
  }
};

}  // namespace narrowbit::cuda
