// Attention in waves: the keys of some sequences are quantized, and then their queries attend.
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "cpu/attention/key_tiles.hpp"
#include "cpu/attention/query_block.hpp"
#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "narrowbit/runtime.hpp"

namespace narrowbit::cpu {
namespace {

// Enough to keep a thread busy, and few enough (512 KiB with 128 channels) to stay in its cache.
constexpr std::int64_t kWaveTilesPerThread = 16;

// Calls `visit(sequence)` for each one that has queries.
template <class Visit>
void for_each_sequence(const Attention& problem, const Visit& visit) {
  const auto visit_heads = [&](std::int64_t batch, std::int64_t first_query, std::int64_t queries,
                               std::int64_t first_key, std::int64_t keys) {
    const std::int64_t shift = diagonal_shift(problem.causal, queries, keys);
    for (std::int64_t head = 0; head < problem.key_heads && queries > 0; ++head) {
      visit(HeadSequence{batch, head, problem.query_heads / problem.key_heads, first_query, queries,
                         first_key, smaller(keys, queries + shift), shift});
    }
  };
  if (!problem.is_packed()) {
    for (std::int64_t batch = 0; batch < problem.batch; ++batch) {
      visit_heads(batch, 0, problem.queries, 0, problem.keys);
    }
    return;
  }
  const SequenceStarts& queries = problem.query_starts;
  const SequenceStarts& keys = problem.key_starts;
  for (std::int64_t i = 0; i < problem.packed_sequences; ++i) {
    visit_heads(0, queries.at(i), queries.at(i + 1) - queries.at(i), keys.at(i),
                keys.at(i + 1) - keys.at(i));
  }
  // The queries outside every sequence.
  const std::int64_t end = queries.at(problem.packed_sequences);
  visit_heads(0, 0, queries.at(0), 0, 0);
  visit_heads(0, end, problem.queries - end, 0, 0);
}

void run_wave(const Kernels& kernels, const Attention& problem,
              std::span<const HeadSequence> sequences) {
  struct Task {
    std::int64_t sequence;
    std::int64_t first_row;
  };
  std::vector<Task> tasks;
  for (std::int64_t i = 0; i < std::ssize(sequences); ++i) {
    // Backwards, so that the shortest causal blocks come last and threads finish together.
    for (std::int64_t block = ceil_div(sequences[i].rows(), QueryBlock::kRows); block-- > 0;) {
      tasks.push_back({i, block * QueryBlock::kRows});
    }
  }
  const KeyTiles tiles(kernels, problem, sequences);
  parallel_for(std::ssize(tasks), 1, [&](std::int64_t begin, std::int64_t end) {
    QueryBlock block(kernels, problem, tiles);
    for (const Task& task : std::span(tasks).subspan(begin, end - begin)) {
      block.attend(sequences[task.sequence], task.sequence, task.first_row);
    }
  });
}

}  // namespace

void run(const Attention& problem) {
  const Kernels& kernels = active_kernels();
  const std::int64_t wave_tiles = kWaveTilesPerThread * cpu_threads();
  std::vector<HeadSequence> wave;
  std::int64_t tiles = 0;
  for_each_sequence(problem, [&](const HeadSequence& sequence) {
    wave.push_back(sequence);
    tiles += larger<std::int64_t>(sequence.tiles(), 1);
    if (tiles < wave_tiles) return;
    run_wave(kernels, problem, wave);
    wave.clear();
    tiles = 0;
  });
  run_wave(kernels, problem, wave);
}

std::string kernel_name(const Attention& /*problem*/) {
  return to_string(active_cpu_isa()) + " int8 attention";
}

}  // namespace narrowbit::cpu
