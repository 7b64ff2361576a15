// TokenGroupQuantization, in one pass.
#include "cuda/format_dispatch.cuh"
#include "cuda/heads/int8_groups.cuh"

namespace narrowbit::cuda {
namespace {

template <class Format, bool Centred>
__global__ void __launch_bounds__(kMaxTileThreads, kResidentTiles<Format>)
    quantize_token_groups(const TokenGroupQuantization problem, const TileOrder order) {
  const HeadShape& shape = problem.shape;
  const auto [batch, head, first_token] = order.place(blockIdx.x);
  const int channels = shape.channels - own_first_channel();
  admit_next_kernel();
  await_previous_kernel();
  const TokenTile<Format> tile(problem.input, problem.input.offset(batch, head, first_token),
                               shape.channels, tokens_before(shape.tokens - first_token),
                               Reading::Last);
  float mean[kChunkChannels] = {};
  if constexpr (Centred) {
    const auto* stored = static_cast<const typename Format::Storage*>(problem.mean.data);
    gather_chunk<Format>(stored + problem.mean.offset(batch, head, 0, own_first_channel()),
                         problem.mean.channel_stride, channels)
        .decode(mean);
  }
  const auto adjust = [&](float value, int c) {
    return Centred ? value - mean[c] : value * problem.factor;
  };

  const Coding coding = token_group_coding(group_amax(tile, problem.group, adjust));
  const std::int64_t own_token = first_token + own_first_token();
  const std::int64_t group = own_token >> (__ffs(problem.group) - 1);
  if (own_first_channel() == 0 && (own_token & (problem.group - 1)) == 0 && group < problem.groups)
    problem.scales[(batch * shape.heads + head) * problem.groups + group] = coding.scale;

  const HeadTensor& codes = problem.codes;
  auto* target = static_cast<std::uint8_t*>(codes.data) +
                 codes.offset(batch, head, own_token, own_first_channel());
  const bool in_chunks = moves_in_chunks(codes, shape.channels, 1);
#pragma unroll
  for (int token = 0; token < kThreadTokens; ++token, target += codes.token_stride) {
    if (!tile.has(token) || channels <= 0) continue;
    const uint2 words = int8_codes(tile, token, coding.factor, adjust);
    if (in_chunks) {
      *reinterpret_cast<uint2*>(target) = words;
    } else {
      scatter_chunk({words.x, words.y}, target, codes.channel_stride, channels);
    }
  }
}

}  // namespace

void run(const TokenGroupQuantization& problem, Queue queue) {
  const TileOrder order(problem.shape, problem.groups * problem.group);
  const LaunchShape shape{checked_grid(order.tiles), tile_threads(problem.shape.channels)};
  dispatch_half(problem.input.dtype, [&]<class Format>(Format) {
    if (problem.mean.data != nullptr) {
      launch<quantize_token_groups<Format, true>>(shape, queue, problem, order);
    } else {
      launch<quantize_token_groups<Format, false>>(shape, queue, problem, order);
    }
  });
}

}  // namespace narrowbit::cuda
