// GroupedMatmul: sorts the tokens by expert into the workspace, and runs an ordinary kernel over a
// table of tiles. The host never learns how many tokens an expert has.
#include "cuda/carver.hpp"
#include "cuda/launch.cuh"
#include "cuda/matmul/kernels.hpp"
#include "cuda/matmul/tile_choice.hpp"

namespace narrowbit::cuda {
namespace {

constexpr int kCountThreads = 1024;
constexpr int kSortWarps = 8;

struct Sorting {
  Sorting(const GroupedMatmul& problem, const Hardware& hardware) : sorted(problem.stack) {
    const Matmul& stack = problem.stack;
    const int element = element_bytes(stack.a.dtype);
    row_bytes = round_up(larger<std::int64_t>(stack.k * element, 1), 16);
    if (stack.a_scales.data != nullptr)
      row_scales = stack.a_scales.block_stride == 0 ? 1 : ceil_div(stack.k, 1 << kBlockShift);
    Carver carver(problem.workspace);
    carver.take(tokens, stack.m * row_bytes);
    carver.take(scales, stack.m * row_scales);
    sorted.a = {tokens, stack.a.dtype, row_bytes / element};
    sorted.a_scales = {scales, row_scales, stack.a_scales.block_stride == 0 ? 0 : 1};

    plan = choose_grouped_plan(sorted, problem.experts, hardware);
    tile_count = smaller(stack.m, stack.m / plan.tokens + problem.experts);
    carver.take(tiles, tile_count);
    carver.take(first_tokens, problem.experts + 1);
    carver.take(ranks, stack.m);
    carver.take(out_rows, stack.m);
    bytes = carver.used();
  }

  Matmul sorted;
  MatmulPlan plan;
  std::int64_t row_bytes = 0;
  std::int64_t row_scales = 0;
  std::int64_t tile_count = 0;
  std::uint8_t* tokens = nullptr;
  float* scales = nullptr;
  GroupTile* tiles = nullptr;
  int* first_tokens = nullptr;  // of each expert, and of the rows that have none
  int* ranks = nullptr;         // of each row among its expert's
  int* out_rows = nullptr;
  std::size_t bytes = 0;
};

// The sum of `value` over this lane and those before it.
__device__ int running_sum(int value) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += before;
  }
  return value;
}

// The order among an expert's tokens varies from run to run, and changes no result.
__global__ void __launch_bounds__(kCountThreads)
    count_tokens(const GroupedMatmul problem, const Sorting sorting) {
  __shared__ int counts[kMaxExperts + 1];
  for (int expert = threadIdx.x; expert <= problem.experts; expert += kCountThreads)
    counts[expert] = 0;
  admit_next_kernel();
  await_previous_kernel();
  for (int tile = threadIdx.x; tile < sorting.tile_count; tile += kCountThreads)
    sorting.tiles[tile] = {};
  __syncthreads();
  constexpr int kAtOnce = 8;  // loads in flight
  for (int first = threadIdx.x; first < problem.stack.m; first += kAtOnce * kCountThreads) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      experts[i] = problem.expert_of(smaller<int>(first + i * kCountThreads, problem.stack.m - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (const int row = first + i * kCountThreads; row < problem.stack.m)
        sorting.ranks[row] = atomicAdd(counts + experts[i], 1);
    }
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;

  const int size = sorting.plan.tokens;
  int tokens_before = 0;
  int tiles_before = 0;
  for (int first = 0; first < problem.experts; first += kWarpSize) {
    const int expert = first + threadIdx.x;
    const int tokens = expert < problem.experts ? counts[expert] : 0;
    const int tiles = (tokens + size - 1) / size;
    const int first_token = tokens_before + running_sum(tokens) - tokens;
    const int first_tile = tiles_before + running_sum(tiles) - tiles;
    if (expert < problem.experts) sorting.first_tokens[expert] = first_token;
    for (int i = 0; i < tiles; ++i)
      sorting.tiles[first_tile + i] = {expert, first_token + i * size,
                                       smaller(tokens - i * size, size)};
    tokens_before = __shfl_sync(kWholeWarp, first_token + tokens, kWarpSize - 1);
    tiles_before = __shfl_sync(kWholeWarp, first_tile + tiles, kWarpSize - 1);
  }
  if (threadIdx.x == 0) sorting.first_tokens[problem.experts] = tokens_before;
}

// A warp for each row.
__global__ void __launch_bounds__(kSortWarps* kWarpSize)
    sort_tokens(const GroupedMatmul problem, const Sorting sorting, int element, bool aligned) {
  const Matmul& stack = problem.stack;
  const int lane = threadIdx.x % kWarpSize;
  const int row = blockIdx.x * kSortWarps + threadIdx.x / kWarpSize;
  admit_next_kernel();
  await_previous_kernel();
  if (row >= stack.m) return;
  const int expert = problem.expert_of(row);
  if (expert == problem.experts) {
    for (std::int64_t column = lane; column < problem.channels(); column += kWarpSize)
      store_float(stack.out.data, stack.out.dtype, stack.out.offset(row, column), 0);
    // The last expert's tile reaches past its tokens, and is not to read unwritten memory.
    if (sorting.ranks[row] >= sorting.plan.tokens) return;
  }

  const int token = row / static_cast<int>(problem.routes);
  const int place = sorting.first_tokens[expert] + sorting.ranks[row];
  if (lane == 0) sorting.out_rows[place] = row;
  for (std::int64_t block = lane; block < sorting.row_scales; block += kWarpSize)
    sorting.scales[place * sorting.row_scales + block] = stack.a_scales.at(token, block);
  const auto* __restrict__ source =
      static_cast<const std::uint8_t*>(stack.a.data) + stack.a.offset(token, 0) * element;
  std::uint8_t* __restrict__ target = sorting.tokens + place * sorting.row_bytes;
  const std::int64_t pieces = aligned ? stack.k * element / 16 : 0;
#pragma unroll 4
  for (std::int64_t piece = lane; piece < pieces; piece += kWarpSize)
    reinterpret_cast<uint4*>(target)[piece] = reinterpret_cast<const uint4*>(source)[piece];
  for (std::int64_t column = pieces * 16 / element + lane; column < stack.k; column += kWarpSize) {
    for (int byte = 0; byte < element; ++byte)
      target[column * element + byte] = source[column * stack.a.column_stride * element + byte];
  }
}

}  // namespace

void run(const GroupedMatmul& problem, Queue queue) {
  const DeviceScope scope(queue.device);
  const Sorting sorting(problem, hardware(queue.device));
  const Matrix& tokens = problem.stack.a;
  launch<count_tokens>({1, kCountThreads}, queue, problem, sorting);
  launch<sort_tokens>({dim3(ceil_div(problem.stack.m, kSortWarps)), kSortWarps * kWarpSize}, queue,
                      problem, sorting, element_bytes(tokens.dtype), has_aligned_rows(tokens));
  const RowGroups groups{sorting.tiles, sorting.out_rows, sorting.tile_count, problem.channels()};
  if (sorting.plan.kernel == MatmulKernel::Sm80)
    return run_sm80(sorting.sorted, sorting.plan, queue, groups);
  run_sm90_split(sorting.sorted, sorting.plan, queue, groups);
}

std::size_t workspace_bytes(const GroupedMatmul& problem, int device) {
  return Sorting(problem, hardware(device)).bytes;
}

std::string kernel_name(const GroupedMatmul& problem, int device) {
  const Sorting sorting(problem, hardware(device));
  return "grouped " + to_string(sorting.sorted, sorting.plan);
}

}  // namespace narrowbit::cuda
