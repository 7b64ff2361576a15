// Quantizes the keys, and on Hopper the values, into tiles in the workspace.
#include "cuda/attention/kernels.hpp"
#include "cuda/attention/sequences.cuh"
#include "cuda/attention/tile_layout.cuh"
#include "cuda/heads/int8_groups.cuh"
#include "cuda/heads/transposed_codes.cuh"

namespace narrowbit::cuda {
namespace {

static_assert(kTileTokens == kTileKeys);

NARROWBIT_INLINE int parts_of_slot(const AttentionPlan& plan) { return plan.hopper ? 2 : 1; }

// The keys or the values of one slot.
template <class Format>
class Part {
 public:
  __device__ Part(const Attention& problem, const AttentionPlan& plan, unsigned number)
      : problem_(problem),
        plan_(plan),
        is_values_(plan.hopper && number % 2 == 1),
        slot_(plan.hopper ? number / 2 : number),
        flat_head_(slot_ / plan.key_slots),
        sequence_(
            problem, plan,
            sequence_of_slot(plan.key_starts, plan.sequences, kTileKeys, slot_ % plan.key_slots)),
        tile_(slot_ % plan.key_slots - sequence_.first_key_slot()),
        record_(std::int64_t{flat_head_} * plan.sequences + sequence_.index) {}

  __device__ void measure() const {
    if (is_spare()) return;
    const unsigned present = present_tokens();
    const TokenTile<Format> tile = load(present, Reading::Again);
    if (is_values_) {
      raise_maxima(tile, channels(), totals(), &ChannelTotals::high,
                   [](float x) { return fabsf(x); });
    } else if (problem_.smooth_keys) {
      add_sums(tile, channels(), totals());
      if (plan_.uses != nullptr && own_first_channel() == 0)
        atomicAdd(&progress().counted_tokens, __popc(present));
    }
    finish_measuring(progress());
  }

  __device__ void quantize() const {
    if (is_spare()) return;
    const TokenTile<Format> tile = load(present_tokens(), Reading::Last);
    const ChannelTotals own =
        await_totals(progress(), sequence_.tiles() * parts_of_slot(plan_), totals(), channels());
    is_values_ ? quantize_values(tile, own) : quantize_keys(tile, own);
  }

 private:
  __device__ bool is_spare() const { return tile_ < 0 || tile_ >= sequence_.tiles(); }
  __device__ int channels() const {
    return is_values_ ? problem_.value_channels : problem_.channels;
  }
  __device__ HeadProgress& progress() const { return plan_.progress[record_]; }
  __device__ ChannelTotals* totals() const {
    return plan_.totals + record_ * plan_.statistics_channels;
  }
  __device__ unsigned batch() const {
    return flat_head_ / static_cast<unsigned>(problem_.key_heads);
  }
  __device__ unsigned head() const {
    return flat_head_ % static_cast<unsigned>(problem_.key_heads);
  }

  __device__ unsigned present_tokens() const {
    const unsigned inside = tokens_before(sequence_.keys - tile_ * kTileKeys);
    if (plan_.uses == nullptr) return inside;
    const TileUse& use = plan_.uses[first_use(problem_, plan_, batch(), head()) + tile_];
    return inside &
           (is_values_ ? use.values : use.keys)[own_first_token() / 32] >> own_first_token() % 32;
  }

  __device__ TokenTile<Format> load(unsigned present, Reading reading) const {
    const HeadTensor& tensor = is_values_ ? problem_.value : problem_.key;
    return {tensor, tensor.offset(batch(), head(), sequence_.first_key + tile_ * kTileKeys),
            channels(), present, reading};
  }

  __device__ void publish(float* statistics, float value) const {
    if (tile_ == 0 && threadIdx.x < channels())
      statistics[record_ * plan_.statistics_channels + threadIdx.x] = value;
  }

  __device__ void quantize_keys(const TokenTile<Format>& tile, const ChannelTotals& own) const {
    const unsigned count =
        plan_.uses == nullptr ? sequence_.keys : __ldcg(&progress().counted_tokens);
    const float mean = channel_mean(own.sum, larger(count, 1U));
    publish(plan_.key_means, mean);
    float means[kChunkChannels];
    share_channels(mean, tile_scratch(), means);
    const auto centre = [&](float value, int c) { return value - means[c]; };
    const Coding coding = channel_coding(0, group_amax(tile, kLaneKeys, centre), 0, Int8::kMax);
    if (own_first_channel() == 0 && own_first_token() % kLaneKeys == 0)
      plan_.key_scales[std::int64_t{slot_} * kTileScales + own_first_token() / kLaneKeys] =
          coding.scale;

    // Two lanes trade halves of two keys, so that each stores a whole row of a cell.
    const bool is_odd = threadIdx.x % 2 == 1;
    std::uint8_t* column = plan_.tile(slot_) + own_first_channel() / kCellBytes * kKeyColumnBytes;
#pragma unroll
    for (int token = 0; token < kThreadTokens; token += 2) {
      const uint2 even = int8_codes(tile, token, coding.factor, centre);
      const uint2 odd = int8_codes(tile, token + 1, coding.factor, centre);
      const uint2 other{__shfl_xor_sync(kWholeWarp, is_odd ? even.x : odd.x, 1),
                        __shfl_xor_sync(kWholeWarp, is_odd ? even.y : odd.y, 1)};
      if (own_first_channel() >= plan_.stored_key_channels) continue;
      reinterpret_cast<uint4*>(column)[row_of_key(own_first_token() + token + is_odd)] =
          is_odd ? uint4{other.x, other.y, odd.x, odd.y} : uint4{even.x, even.y, other.x, other.y};
    }
  }

  __device__ void quantize_values(const TokenTile<Format>& tile, const ChannelTotals& own) const {
    const float amax = from_ordered(larger(own.high, ordered(0)));
    const Coding coding = channel_coding(0, amax, 0, Fp8::kMax);
    publish(plan_.value_scales, coding.scale);
    const TransposedCodes staged(tile, 0, coding.factor);
    auto* rows = reinterpret_cast<uint4*>(plan_.tile(slot_) + plan_.key_bytes());
    for (int i = threadIdx.x; i < plan_.value_bytes() / kCellBytes; i += blockDim.x) {
      const int channel = channel_of_row(i / 64 * 8 + i % 8);
      const int key = i / 8 % 8 * 4;
      rows[i] = {staged.word(channel, key), staged.word(channel, key + kLaneKeys),
                 staged.word(channel, key + 2 * kLaneKeys),
                 staged.word(channel, key + 3 * kLaneKeys)};
    }
  }

  const Attention& problem_;
  const AttentionPlan& plan_;
  bool is_values_;
  unsigned slot_;  // counted through all heads
  unsigned flat_head_;
  Sequence sequence_;
  int tile_;
  std::int64_t record_;
};

template <class Format>
__global__ void __launch_bounds__(kMaxTileThreads, kResidentTiles<Format>)
    prepare(const __grid_constant__ Attention problem, const __grid_constant__ AttentionPlan plan,
            const TwoPasses passes) {
  passes.run([&](unsigned number) { Part<Format>(problem, plan, number).measure(); },
             [&](unsigned number) { Part<Format>(problem, plan, number).quantize(); });
}

}  // namespace

void prepare_keys_and_values(const Attention& problem, const AttentionPlan& plan, Queue queue) {
  const std::int64_t head_parts = std::int64_t{plan.key_slots} * parts_of_slot(plan);
  const TwoPasses passes(problem.batch * problem.key_heads * head_parts, head_parts);
  const LaunchShape shape{passes.blocks, tile_threads(plan.statistics_channels),
                          tile_scratch_bytes(plan.statistics_channels)};
  dispatch_float(problem.key.dtype, [&]<class Format>(Format) {
    launch<prepare<Format>>(shape, queue, problem, plan, passes);
  });
}

}  // namespace narrowbit::cuda
