// Attention of one new token to the cache. Blocks share out a head's keys and leave partial sums,
// which a second kernel joins and quantizes. Within a block, a team of lanes takes a key, and
// applies it to several queries of its group.
#include <bit>

#include "cuda/fused/row.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTeamKeys = 4;         // that a team has in flight
constexpr int kLeastSplitKeys = 64;  // a block's first round at a head size of 128

// How the keys are shared out. The length is only known on the device, so a split may get none.
struct Splits {
  __device__ Splits(const DecodeAttention::Keys& seen, int most) {
    const auto count = static_cast<unsigned>(seen.end - seen.first);
    keys = ((count + most - 1) / most + kLeastSplitKeys - 1) / kLeastSplitKeys * kLeastSplitKeys;
    used = count == 0 ? 0 : (count + keys - 1) / keys;
  }

  unsigned keys;
  int used;
};

// Sums are in units of 2^top.
struct alignas(8) Softmax {
  float top;
  float total;
};

struct Partials {
  __device__ Partials(const DecodeAttention& problem, std::int64_t batch, int head) {
    const std::int64_t first = (batch * problem.heads + head) * kMaxKeySplits;
    const std::int64_t count = problem.out.rows * problem.heads * kMaxKeySplits;
    sums = problem.workspace + first * problem.channels;
    softmaxes = reinterpret_cast<Softmax*>(problem.workspace + count * problem.channels) + first;
  }

  float* sums;  // [split, channel]
  Softmax* softmaxes;
};

// A lane's chunk of a key or a value.
template <class Format>
struct Cached {
  __device__ void load(const CacheTensor& cache, std::int64_t batch, int head, std::int64_t key,
                       int chunk) {
    const auto* data = static_cast<const typename Format::Storage*>(cache.values.data);
    stored = chunks_of<Format>(data + cache.values.offset(batch, head, key))[chunk];
  }
  __device__ void decode(ChunkValues& values) const { stored.decode(values); }
  __device__ float scaled(float value) const { return value; }

  Chunk<Format> stored;
};

template <>
struct Cached<Fp8> {
  __device__ void load(const CacheTensor& cache, std::int64_t batch, int head, std::int64_t key,
                       int chunk) {
    const auto* data = static_cast<const std::uint8_t*>(cache.values.data);
    codes = reinterpret_cast<const uint2*>(data + cache.values.offset(batch, head, key))[chunk];
    scale = *cache.scale(batch, head, key);
  }
  __device__ void decode(ChunkValues& values) const {
    Chunk<Float16>{{ptx::decode_pair<Fp8, Float16, false>(codes.x),
                    ptx::decode_pair<Fp8, Float16, true>(codes.x),
                    ptx::decode_pair<Fp8, Float16, false>(codes.y),
                    ptx::decode_pair<Fp8, Float16, true>(codes.y)}}
        .decode(values);
  }
  __device__ float scaled(float value) const { return value * scale; }

  uint2 codes;
  float scale;
};

// One team's share of the attention of `Queries` heads.
template <class Format, int Queries>
struct TeamAttention {
  __device__ void add(const Cached<Format> (&keys)[kTeamKeys],
                      const Cached<Format> (&values)[kTeamKeys], const bool (&shown)[kTeamKeys],
                      int lanes) {
    float scores[Queries][kTeamKeys];
#pragma unroll
    for (int k = 0; k < kTeamKeys; ++k) {
      ChunkValues key;
      keys[k].decode(key);
#pragma unroll
      for (int q = 0; q < Queries; ++q) {
        float score = 0;
#pragma unroll
        for (int j = 0; j < kChunkColumns; ++j) score = fmaf(queries[q][j], key[j], score);
        scores[q][k] = keys[k].scaled(score);
      }
    }
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (auto& own : scores) {
#pragma unroll
        for (float& score : own) score += __shfl_xor_sync(kWholeWarp, score, distance);
      }
    }
#pragma unroll
    for (int q = 0; q < Queries; ++q) {
      float top = softmaxes[q].top;
#pragma unroll
      for (int k = 0; k < kTeamKeys; ++k) top = shown[k] ? fmaxf(top, scores[q][k]) : top;
      const float decay = ptx::fast_exp2(softmaxes[q].top - top);
      softmaxes[q] = {top, softmaxes[q].total * decay};
#pragma unroll
      for (float& sum : sums[q]) sum *= decay;
    }
#pragma unroll
    for (int k = 0; k < kTeamKeys; ++k) {
      if (!shown[k]) continue;
      ChunkValues value;
      values[k].decode(value);
#pragma unroll
      for (int q = 0; q < Queries; ++q) {
        const float weight = ptx::fast_exp2(scores[q][k] - softmaxes[q].top);
        softmaxes[q].total += weight;
        const float factor = values[k].scaled(weight);
#pragma unroll
        for (int j = 0; j < kChunkColumns; ++j) sums[q][j] = fmaf(factor, value[j], sums[q][j]);
      }
    }
  }

  ChunkValues queries[Queries];
  ChunkValues sums[Queries] = {};
  Softmax softmaxes[Queries];
};

// The grid is (batch, key heads x parts of a group, splits).
template <class Format, int Queries>
__global__ void __launch_bounds__(kThreads, 2)
    attend_splits(const __grid_constant__ DecodeAttention problem, int lane_shift) {
  __shared__ Chunk<Float32> team_sums[Queries][kThreads];
  __shared__ Softmax team_softmaxes[Queries][kThreads / 2];
  const int group = problem.heads / problem.key_heads;
  const int parts = gridDim.y / problem.key_heads;
  const int key_head = blockIdx.y / parts;
  const int first_head = key_head * group + blockIdx.y % parts * Queries;
  const int heads = smaller(Queries, (key_head + 1) * group - first_head);
  const std::int64_t batch = blockIdx.x;
  const int lanes = 1 << lane_shift;
  const int teams = kThreads >> lane_shift;
  const int team = threadIdx.x >> lane_shift;
  const int lane = threadIdx.x & (lanes - 1);
  const int chunk = smaller(lane, problem.channels / kChunkColumns - 1);
  start_pass(problem);

  TeamAttention<Format, Queries> attention;
  const DecodeAttention::Keys seen = problem.seen();
#pragma unroll
  for (int q = 0; q < Queries; ++q) {
    const void* query = problem.query.row({batch, first_head + smaller(q, heads - 1)});
    load_chunk(query, problem.query.dtype, chunk, attention.queries[q]);
#pragma unroll
    for (float& value : attention.queries[q]) value *= lane == chunk ? problem.scale * kLog2E : 0;
    attention.softmaxes[q] = {-kMaxFloat, 0};
  }
  const Splits splits(seen, gridDim.z);
  if (blockIdx.z >= splits.used) return;
  const std::int64_t first = seen.first + std::int64_t{blockIdx.z} * splits.keys;
  const int count = smaller<std::int64_t>(splits.keys, seen.end - first);
  for (int round = 0; round < count; round += teams * kTeamKeys) {
    Cached<Format> keys[kTeamKeys];
    Cached<Format> values[kTeamKeys];
    bool shown[kTeamKeys];
#pragma unroll
    for (int k = 0; k < kTeamKeys; ++k) {
      const int own = round + k * teams + team;
      const std::int64_t key = first + smaller(own, count - 1);
      keys[k].load(problem.keys, batch, key_head, key, chunk);
      values[k].load(problem.values, batch, key_head, key, chunk);
      shown[k] = problem.shows(batch, key) && own < count;
    }
    attention.add(keys, values, shown, lanes);
  }

#pragma unroll
  for (int q = 0; q < Queries; ++q) {
    team_sums[q][threadIdx.x] = Chunk<Float32>::encode(attention.sums[q]);
    if (lane == 0) team_softmaxes[q][team] = attention.softmaxes[q];
  }
  __syncthreads();
  for (int item = threadIdx.x; item < heads * problem.channels; item += kThreads) {
    const int q = item / problem.channels;
    const int channel = item - q * problem.channels;
    Softmax whole{-kMaxFloat, 0};
#pragma unroll 8
    for (int own = 0; own < teams; ++own) whole.top = fmaxf(whole.top, team_softmaxes[q][own].top);
    float sum = 0;
#pragma unroll 8
    for (int own = 0; own < teams; ++own) {
      const Softmax part = team_softmaxes[q][own];
      const float decay = ptx::fast_exp2(part.top - whole.top);
      const Chunk<Float32>& sums = team_sums[q][own * lanes + channel / kChunkColumns];
      whole.total = fmaf(part.total, decay, whole.total);
      sum = fmaf(float_from_bits(sums.words[channel % kChunkColumns]), decay, sum);
    }
    const Partials partials(problem, batch, first_head + q);
    partials.sums[blockIdx.z * problem.channels + channel] = sum;
    if (channel == 0) partials.softmaxes[blockIdx.z] = whole;
  }
}

template <class Format, int Chunks>
__global__ void __launch_bounds__(kMaxRowThreads)
    join_splits(const __grid_constant__ DecodeAttention problem, int most_splits) {
  start_pass(problem);
  const DecodeAttention::Keys seen = problem.seen();
  const Splits splits(seen, most_splits);
  const int head_chunks = problem.channels / kChunkColumns;
  BlockRow<Format, Chunks> row(problem.out.columns);
#pragma unroll
  for (int i = 0; i < Chunks; ++i) {
    const Partials partials(problem, row.index(), row.chunk(i) / head_chunks);
    const Chunk<Float32>* parts = chunks_of<Float32>(partials.sums) + row.chunk(i) % head_chunks;
    Softmax whole{-kMaxFloat, 0};
    ChunkValues sums = {};
#pragma unroll 4
    for (int split = 0; split < splits.used; ++split) {
      const Softmax part = partials.softmaxes[split];
      const Chunk<Float32> own = parts[split * head_chunks];
      const float top = fmaxf(whole.top, part.top);
      const float decay = ptx::fast_exp2(whole.top - top);
      const float weight = ptx::fast_exp2(part.top - top);
      whole = {top, fmaf(part.total, weight, whole.total * decay)};
#pragma unroll
      for (int j = 0; j < kChunkColumns; ++j) {
        sums[j] = fmaf(float_from_bits(own.words[j]), weight, sums[j] * decay);
      }
    }
    const float factor = !seen.is_valid ? quiet_nan() : whole.total == 0 ? 0 : 1 / whole.total;
#pragma unroll
    for (float& sum : sums) sum *= factor;
    row.chunks[i] = Chunk<Format>::encode(sums);
  }
  row.finish(problem.out);
}

}  // namespace

void run(const DecodeAttention& problem, Queue queue) {
  constexpr int kGroupQueries = 4;
  const int group = problem.heads / problem.key_heads;
  const int parts = problem.key_heads * ceil_div(group, kGroupQueries);
  const std::int64_t reach =
      problem.window > 0 ? smaller(problem.window, problem.capacity) : problem.capacity;
  const std::int64_t filling =
      2 * hardware(queue.device).multiprocessors / (problem.out.rows * parts);
  const int splits =
      clamped<std::int64_t>(smaller(filling, ceil_div(reach, kLeastSplitKeys)), 1, kMaxKeySplits);
  const int lane_shift = std::bit_width<unsigned>(problem.channels / kChunkColumns - 1);
  const LaunchShape shape{dim3(checked_grid(problem.out.rows), parts, splits), kThreads};
  const auto attend = [&]<class Format>(Format) {
    if (group == 1) return launch<attend_splits<Format, 1>>(shape, queue, problem, lane_shift);
    launch<attend_splits<Format, kGroupQueries>>(shape, queue, problem, lane_shift);
  };
  if (problem.keys.scales.data != nullptr) {
    attend(Fp8{});
  } else {
    dispatch_float(problem.keys.values.dtype, attend);
  }
  dispatch_rows(problem.out, queue,
                [&]<class Format, class Chunks>(Format, Chunks, LaunchShape rows) {
                  launch<join_splits<Format, Chunks::value>>(rows, queue, problem, splits);
                });
}

}  // namespace narrowbit::cuda
