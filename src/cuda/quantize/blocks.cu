// Scales for blocks and whole tensors, and dequantization.
#include "cuda/teams.cuh"
#include "cuda/tile_walk.cuh"

namespace narrowbit::cuda {
namespace {

__global__ void __launch_bounds__(kTileThreads) quantize_blocks(const BlockQuantization problem) {
  await_previous_kernel();
  BlockTeam team;
  for_each_tile(problem.rows, problem.columns, [&](const Tile& tile) {
    float values[kTileRowsPerThread];
    tile.load(problem.input, values);
    const float amax = float_from_bits(team.max(max_magnitude_bits(values)));
    const Coding coding = symmetric_coding(amax, problem.formula);
    if (threadIdx.x == 0) {
      static_cast<float*>(problem.scales.data)[problem.scales.offset(
          tile.first_row / kBlockSize, tile.column / kBlockSize)] = coding.scale;
    }
    tile.for_each_row([&](int slot, std::int64_t row) {
      static_cast<std::uint8_t*>(problem.codes.data)[problem.codes.offset(row, tile.column)] =
          encode_value(values[slot], coding, problem.codes.dtype, false);
    });
  });
}

// The scale's own memory gathers the maximum, so that no workspace is needed.
__global__ void clear_scale(const TensorScale problem) {
  await_previous_kernel();
  *problem.scale = 0;
}

__global__ void __launch_bounds__(kTileThreads) gather_amax(const TensorScale problem) {
  await_previous_kernel();
  std::uint32_t bits = 0;
  for_each_tile(problem.rows, problem.columns, [&](const Tile& tile) {
    float values[kTileRowsPerThread];
    tile.load(problem.input, values);
    bits = larger(bits, max_magnitude_bits(values));
  });
  bits = BlockTeam().max(bits);
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<std::uint32_t*>(problem.scale), bits);
}

__global__ void amax_to_scale(const TensorScale problem) {
  await_previous_kernel();
  *problem.scale = symmetric_coding(*problem.scale, problem.formula).scale;
}

__global__ void __launch_bounds__(kTileThreads) dequantize(const Dequantization problem) {
  await_previous_kernel();
  for_each_tile(problem.rows, problem.columns, [&](const Tile& tile) {
    float values[kTileRowsPerThread];
    tile.for_each_row(
        [&](int slot, std::int64_t row) { values[slot] = problem.value(row, tile.column); });
    tile.for_each_row([&](int slot, std::int64_t row) {
      store_float(problem.out.data, problem.out.dtype, problem.out.offset(row, tile.column),
                  values[slot]);
    });
  });
}

}  // namespace

void run(const BlockQuantization& problem, Queue queue) {
  launch<quantize_blocks>(tile_walk_shape(problem, queue), queue, problem);
}

void run(const TensorScale& problem, Queue queue) {
  launch<clear_scale>({1, 1}, queue, problem);
  launch<gather_amax>(tile_walk_shape(problem, queue), queue, problem);
  launch<amax_to_scale>({1, 1}, queue, problem);
}

void run(const Dequantization& problem, Queue queue) {
  launch<dequantize>(tile_walk_shape(problem, queue), queue, problem);
}

}  // namespace narrowbit::cuda
