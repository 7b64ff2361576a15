// Norms, rotates and stores attention's heads. A block takes some heads of one token. Each lane has
// a chunk from either half of its head, so both pairings turn within a lane.
#include <bit>

#include "cuda/fused/row.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kThreads = 128;

__device__ void rotate(const HeadRotation& problem, TokenPlace place, const int (&chunks)[2],
                       ChunkValues (&values)[2]) {
  ChunkValues turned[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    ChunkValues cos;
    ChunkValues sin;
    load_chunk(problem.cos.row(place), problem.cos.dtype, chunks[half], cos);
    load_chunk(problem.sin.row(place), problem.sin.dtype, chunks[half], sin);
#pragma unroll
    for (int j = 0; j < kChunkColumns; ++j) {
      const float across = half == 0 ? -values[1][j] : values[0][j];
      const float beside = j % 2 == 0 ? -values[half][j ^ 1] : values[half][j ^ 1];
      const float partner = problem.pairing == Pairing::Halves ? across : beside;
      turned[half][j] = values[half][j] * cos[j] + partner * sin[j];
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kChunkColumns; ++i) values[i / 8][i % 8] = turned[i / 8][i % 8];
}

template <class Format>
__global__ void __launch_bounds__(kThreads)
    rotate_heads(const __grid_constant__ HeadRotation problem, int lane_shift) {
  using Storage = typename Format::Storage;
  const LaneTeam team(lane_shift);
  const TokenPlace place = place_of_block(problem.tokens);
  const int half_chunks = problem.channels / (2 * kChunkColumns);
  const int first_chunk = smaller(team.rank(), half_chunks - 1);
  const int chunks[2] = {first_chunk, first_chunk + half_chunks};
  int head = (blockIdx.y * kThreads + threadIdx.x) >> lane_shift;
  int which = 0;
  while (which < 2 && head >= problem.parts[which].heads) head -= problem.parts[which++].heads;
  const HeadRotation::Part& part = problem.parts[which];
  // Idle lanes stay for the shuffles.
  const bool is_active = head < part.heads && team.rank() < half_chunks;
  start_pass(problem);

  Chunk<Format> loaded[2] = {};
  if (is_active) {
    const auto* input = chunks_of<Format>(static_cast<const Storage*>(part.input.data) +
                                          part.input.offset(place.batch, head, place.token));
    loaded[0] = input[chunks[0]], loaded[1] = input[chunks[1]];
  }
  const std::int64_t target = part.target(place.token);
  ChunkValues values[2];
  loaded[0].decode(values[0]), loaded[1].decode(values[1]);
  if (problem.parts[0].norm.data != nullptr) {
    float squares = 0;
#pragma unroll
    for (int j = 0; j < kChunkColumns; ++j) {
      squares = fmaf(values[0][j], values[0][j], fmaf(values[1][j], values[1][j], squares));
    }
    squares = sum_across_lanes(squares, team.size());
    const float factor = rsqrtf(squares / static_cast<float>(problem.channels) + problem.epsilon);
    if (is_active && part.norm.data != nullptr) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ChunkValues weights;
        load_chunk(part.norm.data, part.norm.dtype, chunks[half], weights);
#pragma unroll
        for (int j = 0; j < kChunkColumns; ++j)
          values[half][j] = values[half][j] * factor * weights[j];
      }
    }
  }
  if (is_active && part.rotates) rotate(problem, place, chunks, values);

  const bool writes = is_active && target >= 0;
  const std::int64_t offset = part.out.values.offset(place.batch, head, target);
  if (part.out.scales.data == nullptr) {
    if (!writes) return;
    auto* out =
        reinterpret_cast<Chunk<Format>*>(static_cast<Storage*>(part.out.values.data) + offset);
    out[chunks[0]] = Chunk<Format>::encode(values[0]);
    out[chunks[1]] = Chunk<Format>::encode(values[1]);
    return;
  }
  const float amax = float_from_bits(team.max(round_chunks<Format>(values)));
  if (!writes) return;
  uint2 codes[2];
  const float scale = encode_chunks(values, amax, DType::Float8E4M3, codes);
  auto* out = reinterpret_cast<uint2*>(static_cast<std::uint8_t*>(part.out.values.data) + offset);
  out[chunks[0]] = codes[0], out[chunks[1]] = codes[1];
  if (team.rank() == 0) *part.out.scale(place.batch, head, target) = scale;
}

}  // namespace

void run(const HeadRotation& problem, Queue queue) {
  const int lane_shift = std::bit_width<unsigned>(problem.channels / (2 * kChunkColumns) - 1);
  const int heads = problem.parts[0].heads + problem.parts[1].heads + problem.parts[2].heads;
  const dim3 grid(checked_grid(problem.batch * problem.tokens),
                  ceil_div(heads << lane_shift, kThreads));
  dispatch_float(problem.parts[0].input.dtype, [&]<class Format>(Format) {
    launch<rotate_heads<Format>>({grid, kThreads}, queue, problem, lane_shift);
  });
}

}  // namespace narrowbit::cuda
