// Norms, rotates and stores attention's heads. A team of lanes takes `Heads` heads of one token,
// which share their angles and weights. Each lane has a chunk from either half of a head, so both
// pairings turn within a lane.
#include <algorithm>
#include <bit>

#include "cuda/format_dispatch.cuh"
#include "cuda/fused/row.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kThreads = 128;

using HeadValues = ChunkValues[2];

struct Teams {
  int lane_shift;
  int per_part[3];
  unsigned per_token;
  unsigned count;
};

// A lane's two chunks.
struct Halves {
  int chunks[2];

  __device__ void load(const void* row, DType dtype, HeadValues& values) const {
    with_format(dtype, [&]<class Stored>(Stored) {
      const Chunk<Stored>* all = chunks_of<Stored>(row);
      const Chunk<Stored> both[] = {all[chunks[0]], all[chunks[1]]};
      both[0].decode(values[0]), both[1].decode(values[1]);
    });
  }
};

template <Pairing Kind>
__device__ void rotate(const HeadValues& cos, const HeadValues& sin, HeadValues& values) {
#pragma unroll
  for (int pair = 0; pair < kChunkColumns; ++pair) {
    const int first = Kind == Pairing::Halves ? pair : 2 * pair;
    const int second = first + (Kind == Pairing::Halves ? kChunkColumns : 1);
    const auto at = [](auto& head, int i) -> auto& { return head[i / 8][i % 8]; };
    const float x = at(values, first);
    const float y = at(values, second);
    at(values, first) = x * at(cos, first) - y * at(sin, first);
    at(values, second) = y * at(cos, second) + x * at(sin, second);
  }
}

template <class Format, int Heads>
__global__ void __launch_bounds__(kThreads)
    rotate_heads(const __grid_constant__ HeadRotation problem, const Teams teams) {
  using Storage = typename Format::Storage;
  const LaneTeam team(teams.lane_shift);
  const unsigned id =
      block_from_end() * (kThreads >> teams.lane_shift) + (threadIdx.x >> teams.lane_shift);
  const unsigned row = smaller(id, teams.count - 1) / teams.per_token;
  const TokenPlace place = place_of(row, problem.tokens);
  int group = id - row * teams.per_token;
  int which = 0;
  if (group >= teams.per_part[0]) group -= teams.per_part[0], which = 1;
  if (which == 1 && group >= teams.per_part[1]) group -= teams.per_part[1], which = 2;
  const HeadRotation::Part& part = problem.parts[which];
  const int half_chunks = problem.channels / (2 * kChunkColumns);
  const int first_chunk = smaller(team.rank(), half_chunks - 1);
  const Halves own{first_chunk, first_chunk + half_chunks};
  const int first_head = group * Heads;
  // Idle lanes stay for the shuffles.
  const int heads = team.rank() < half_chunks ? part.heads - first_head : 0;
  start_pass(problem);

  Chunk<Format> loaded[Heads][2] = {};
#pragma unroll
  for (int i = 0; i < Heads; ++i) {
    const auto* input =
        chunks_of<Format>(static_cast<const Storage*>(part.input.data) +
                          part.input.offset(place.batch, first_head + i, place.token));
    if (i < heads) loaded[i][0] = input[own.chunks[0]], loaded[i][1] = input[own.chunks[1]];
  }
  const std::int64_t target = part.target(place.token);
  HeadValues weights = {}, cos = {}, sin = {};
  if (part.norm.data != nullptr) own.load(part.norm.data, part.norm.dtype, weights);
  if (part.rotates) {
    own.load(problem.cos.row(place), problem.cos.dtype, cos);
    own.load(problem.sin.row(place), problem.sin.dtype, sin);
  }

#pragma unroll
  for (int i = 0; i < Heads; ++i) {
    HeadValues values;
    loaded[i][0].decode(values[0]), loaded[i][1].decode(values[1]);
    if (problem.parts[0].norm.data != nullptr) {
      float squares = 0;
#pragma unroll
      for (int j = 0; j < kChunkColumns; ++j) {
        squares = fmaf(values[0][j], values[0][j], fmaf(values[1][j], values[1][j], squares));
      }
      squares = sum_across_lanes(squares, team.size());
      const float factor = rsqrtf(squares / static_cast<float>(problem.channels) + problem.epsilon);
      if (part.norm.data != nullptr) {
#pragma unroll
        for (int j = 0; j < 2 * kChunkColumns; ++j)
          values[j / 8][j % 8] = values[j / 8][j % 8] * factor * weights[j / 8][j % 8];
      }
    }
    if (part.rotates) {
      problem.pairing == Pairing::Halves ? rotate<Pairing::Halves>(cos, sin, values)
                                         : rotate<Pairing::Neighbours>(cos, sin, values);
    }

    const Chunk<Format> results[] = {Chunk<Format>::encode(values[0]),
                                     Chunk<Format>::encode(values[1])};
    const bool writes = i < heads && target >= 0;
    const std::int64_t offset = part.out.values.offset(place.batch, first_head + i, target);
    if (Heads > 1 || part.out.scales.data == nullptr) {
      auto* out =
          reinterpret_cast<Chunk<Format>*>(static_cast<Storage*>(part.out.values.data) + offset);
      if (writes) out[own.chunks[0]] = results[0], out[own.chunks[1]] = results[1];
      continue;
    }
    const float amax = float_from_bits(team.max(i < heads ? largest_magnitude(results) : 0));
    if (!writes) continue;
    auto* out = reinterpret_cast<uint2*>(static_cast<std::uint8_t*>(part.out.values.data) + offset);
    const float scale = encode_chunks(results, amax, DType::Float8E4M3, [&](int half, uint2 codes) {
      out[own.chunks[half]] = codes;
    });
    if (team.rank() == 0) *part.out.scale(place.batch, first_head + i, target) = scale;
  }
}

template <int Heads>
void launch_rotation(const HeadRotation& problem, Queue queue) {
  Teams teams{};
  teams.lane_shift = std::bit_width<unsigned>(problem.channels / (2 * kChunkColumns) - 1);
  for (int i = 0; i < 3; ++i) {
    teams.per_part[i] = ceil_div(problem.parts[i].heads, Heads);
    teams.per_token += teams.per_part[i];
  }
  teams.count = checked_grid(problem.batch * problem.tokens * teams.per_token);
  const dim3 grid(ceil_div(teams.count, kThreads >> teams.lane_shift));
  dispatch_float(problem.parts[0].input.dtype, [&]<class Format>(Format) {
    launch<rotate_heads<Format, Heads>>({grid, kThreads}, queue, problem, teams);
  });
}

}  // namespace

void run(const HeadRotation& problem, Queue queue) {
  // Few tokens want many threads, for latency. Only that form writes an fp8 cache.
  const bool are_few = problem.batch * problem.tokens <= 2 * hardware(queue.device).multiprocessors;
  const bool writes_codes = std::ranges::any_of(
      problem.parts, [](const auto& part) { return part.out.scales.data != nullptr; });
  are_few || writes_codes ? launch_rotation<1>(problem, queue) : launch_rotation<4>(problem, queue);
}

}  // namespace narrowbit::cuda
