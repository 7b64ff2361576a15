// The quantizers that need statistics of each channel: MeanSubtraction and ChannelQuantization.
#include "cuda/format_dispatch.cuh"
#include "cuda/heads/transposed_codes.cuh"

namespace narrowbit::cuda {
namespace {

// A tile, with its head's part of the workspace.
template <class Format>
struct HeadTile {
  template <class Problem>
  __device__ HeadTile(const Problem& problem, const TileOrder& order, unsigned index,
                      Reading reading)
      : place(order.place(index)),
        head(place.batch * problem.shape.heads + place.head),
        progress(static_cast<HeadProgress*>(problem.workspace) +
                 head * (problem.shape.channels + 1)),
        totals(reinterpret_cast<ChannelTotals*>(progress + 1)),
        values(problem.input, problem.input.offset(place.batch, place.head, place.first_token),
               problem.shape.channels, tokens_before(problem.shape.tokens - place.first_token),
               reading) {}

  TileOrder::Place place;
  std::int64_t head;  // counted through the batch
  HeadProgress* progress;
  ChannelTotals* totals;
  TokenTile<Format> values;
};

template <class Format>
__global__ void __launch_bounds__(kMaxTileThreads, kResidentTiles<Format>)
    subtract_mean(const MeanSubtraction problem, const TileOrder order, const TwoPasses passes) {
  const int channels = problem.shape.channels;
  const auto measure = [&](unsigned index) {
    const HeadTile<Format> tile(problem, order, index, Reading::Again);
    add_sums(tile.values, channels, tile.totals);
    finish_measuring(*tile.progress);
  };
  const auto rewrite = [&](unsigned index) {
    const HeadTile<Format> tile(problem, order, index, Reading::Last);
    const ChannelTotals totals =
        await_totals(*tile.progress, order.head_tiles, tile.totals, channels);
    const std::uint16_t mean = Format::encode(channel_mean(totals.sum, problem.shape.tokens));
    if (tile.place.first_token == 0 && threadIdx.x < channels)
      static_cast<std::uint16_t*>(problem.mean)[tile.head * channels + threadIdx.x] = mean;
    float means[kChunkChannels];
    share_channels(Format::decode(mean), tile_scratch(), means);

    const HeadTensor& output = problem.output;
    auto* target = static_cast<std::uint16_t*>(output.data) +
                   output.offset(tile.place.batch, tile.place.head,
                                 tile.place.first_token + own_first_token(), own_first_channel());
    const bool in_chunks = moves_in_chunks(output, channels, sizeof *target);
#pragma unroll
    for (int token = 0; token < kThreadTokens; ++token, target += output.token_stride) {
      if (!tile.values.has(token) || own_first_channel() >= channels) continue;
      float values[kChunkChannels];
      tile.values.read(token, values);
#pragma unroll
      for (int c = 0; c < kChunkChannels; ++c) values[c] -= means[c];
      if constexpr (!std::is_same_v<Format, Float16>) Chunk<Format>::encode(values).decode(values);
      const auto [words] = Chunk<Float16>::encode(values);
      if (in_chunks) {
        __stcs(reinterpret_cast<uint4*>(target), {words[0], words[1], words[2], words[3]});
      } else {
        scatter_chunk(words, target, output.channel_stride, channels - own_first_channel());
      }
    }
  };
  passes.run(measure, rewrite);
}

__device__ void store_shuffled(const TransposedCodes& staged, const ChannelQuantization& problem,
                               const TileOrder::Place& place) {
  constexpr int kRun = 16;
  constexpr int kRuns = kTileTokens / kRun;
  const HeadTensor& codes = problem.codes;
  const int token = threadIdx.x % kRuns * kRun;
  if (place.first_token + token >= round_up(problem.shape.tokens, kTokenPadding)) return;
  for (int channel = threadIdx.x / kRuns; channel < problem.shape.channels;
       channel += blockDim.x / kRuns) {
    std::uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] =
          __byte_perm(staged.word(channel, token + i / 2 * 4),
                      staged.word(channel, token + i / 2 * 4 + 8), i % 2 == 0 ? 0x5410 : 0x7632);
    }
    auto* target = static_cast<std::uint8_t*>(codes.data) +
                   codes.offset(place.batch, place.head, place.first_token + token, channel);
    if (reinterpret_cast<std::uintptr_t>(target) % sizeof words == 0) {
      __stcs(reinterpret_cast<uint4*>(target), {words[0], words[1], words[2], words[3]});
    } else {
      scatter_chunk(words, target, 1, kRun);
    }
  }
}

template <class Format>
__global__ void __launch_bounds__(kMaxTileThreads, kResidentTiles<Format>)
    quantize_channels(const ChannelQuantization problem, const TileOrder order,
                      const TwoPasses passes) {
  const int channels = problem.shape.channels;
  const auto measure = [&](unsigned index) {
    const HeadTile<Format> tile(problem, order, index, Reading::Again);
    if (problem.means != nullptr) add_sums(tile.values, channels, tile.totals);
    raise_maxima(tile.values, channels, tile.totals, &ChannelTotals::high,
                 [](float x) { return x; });
    raise_maxima(tile.values, channels, tile.totals, &ChannelTotals::negated_low,
                 [](float x) { return -x; });
    finish_measuring(*tile.progress);
  };
  const auto rewrite = [&](unsigned index) {
    const HeadTile<Format> tile(problem, order, index, Reading::Last);
    const ChannelTotals totals =
        await_totals(*tile.progress, order.head_tiles, tile.totals, channels);
    const float mean = channel_mean(totals.sum, problem.shape.tokens);
    const Coding coding = channel_coding(-from_ordered(totals.negated_low),
                                         from_ordered(totals.high), mean, problem.max_code);
    if (tile.place.first_token == 0 && threadIdx.x < channels) {
      problem.scales[tile.head * channels + threadIdx.x] = coding.scale;
      if (problem.means != nullptr) problem.means[tile.head * channels + threadIdx.x] = mean;
    }
    store_shuffled(TransposedCodes(tile.values, mean, coding.factor), problem, tile.place);
  };
  passes.run(measure, rewrite);
}

template <auto Kernel, class Problem>
void launch_passes(const Problem& problem, Queue queue) {
  const int channels = problem.shape.channels;
  const TileOrder order(problem.shape, problem.shape.tokens);
  const TwoPasses passes(order.tiles, order.head_tiles);
  clear(problem.workspace, channel_workspace_bytes(problem.shape), queue);
  launch<Kernel>({passes.blocks, tile_threads(channels), tile_scratch_bytes(channels)}, queue,
                 problem, order, passes);
}

__global__ void write_zeros(uint4* memory, std::int64_t count) {
  admit_next_kernel();
  await_previous_kernel();
  for (std::int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x)
    memory[i] = {};
}

}  // namespace

void clear(void* memory, std::size_t bytes, Queue queue) {
  constexpr int kThreads = 256;
  const std::int64_t count = bytes / sizeof(uint4);
  launch<write_zeros>({strided_grid(ceil_div(count, kThreads), queue), kThreads}, queue,
                      static_cast<uint4*>(memory), count);
}

std::size_t channel_workspace_bytes(const HeadShape& shape) {
  static_assert(sizeof(HeadProgress) == sizeof(ChannelTotals));
  return shape.batch * shape.heads * (shape.channels + 1) * sizeof(ChannelTotals);
}

void run(const MeanSubtraction& problem, Queue queue) {
  dispatch_half(problem.input.dtype, [&]<class Format>(Format) {
    launch_passes<subtract_mean<Format>>(problem, queue);
  });
}

void run(const ChannelQuantization& problem, Queue queue) {
  dispatch_half(problem.input.dtype, [&]<class Format>(Format) {
    launch_passes<quantize_channels<Format>>(problem, queue);
  });
}

}  // namespace narrowbit::cuda
