// The 4-bit product for the fewest tokens, on any GPU. Each warp of a block owns slices of K, keeps
// their tokens in registers, and streams the block's channels past them through a ring of its own.
// So nothing but a weight's first bytes is waited for, and warps meet only to add up.
#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/four_bit_decoder.cuh"
#include "cuda/matmul/kernels.hpp"
#include "cuda/ptx/mma.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kTileChannels = 16;
constexpr int kGroupTiles = kSlicedChannels / kTileChannels;
constexpr int kSliceChunks = kSliceDepth / kChunkDepth;
constexpr int kRowBytes = kSliceDepth / 2;
constexpr int kTileBytes = kTileChannels * kRowBytes;
static_assert(kSlicedWarpBytes == kGroupTiles * kTileBytes);

// A warp's unit of work: one slice of a group's two tiles.
struct Step {
  int channel;
  int slice;
};

// words[c][i] is a lane's quarter of chunk c in row g + 8i.
struct TileCodes {
  std::uint32_t words[kSliceChunks][2];
};

// A slot for each tile of a step, with the 16-byte chunks of a row swizzled over the banks.
class WarpRing {
 public:
  __device__ WarpRing(const Matmul& problem, char* memory, int end_channel)
      : codes_(problem.four_bit.codes), stride_(problem.k / 2), end_channel_(end_channel) {
    const unsigned lane = threadIdx.x % kWarpSize;
    const auto at = [&](unsigned row, unsigned chunk) {
      return ptx::kept(ptx::shared_address(memory) + row * kRowBytes + (chunk ^ row % 8) * 16);
    };
    lane_row_ = ptx::kept(lane / 8), lane_byte_ = ptx::kept(lane % 8 * 16);
    filled_at_ = at(lane / 8, lane % 8), read_at_ = at(lane % 16, lane / 16);
  }

  __device__ void prefetch(Step step) const {
    const int row = step.channel + threadIdx.x % kWarpSize;
    if (row < end_channel_)
      ptx::prefetch_to_l2(codes_ + step.slice * kRowBytes + std::uint64_t{stride_} * row);
  }

  // What lies outside the weight keeps old codes, which meet tokens of 0 or are never written.
  __device__ void fill(Step step, int tile) {
    const unsigned byte = step.slice * kRowBytes + lane_byte_;
    const unsigned row = step.channel + tile * kTileChannels + lane_row_;
    const int rows = byte < stride_ ? end_channel_ - row : 0;
    const std::uint8_t* source = codes_ + byte + std::uint64_t{stride_} * row;
#pragma unroll
    for (int i = 0; i < kTileChannels; i += 4) {
      ptx::copy_16_bytes_if(i < rows, (filled_at_ ^ i % 8 * 16) + tile * kTileBytes + i * kRowBytes,
                            source + std::uint64_t{stride_} * i);
    }
    ptx::commit_copies();
  }

  // Empties the slot that was filled first, and fills it again for `next`.
  __device__ TileCodes take(int tile, Step next) {
    TileCodes codes;
    ptx::await_copies<kGroupTiles - 1>();
    __syncwarp();
#pragma unroll
    for (int chunk = 0; chunk < kSliceChunks; chunk += 2) {
      std::uint32_t four[4];
      ptx::load_matrices((read_at_ ^ chunk * 16) + tile * kTileBytes, four);
#pragma unroll
      for (int i = 0; i < 4; ++i) codes.words[chunk + i / 2][i % 2] = four[i];
    }
    __syncwarp();
    fill(next, tile);
    return codes;
  }

 private:
  const std::uint8_t* codes_;
  unsigned stride_;
  int end_channel_;
  unsigned lane_row_;
  unsigned lane_byte_;
  std::uint32_t filled_at_;
  std::uint32_t read_at_;
};

// An MMA sums over K in any order, so a lane takes the eight tokens that its word of codes covers.
template <int Tokens>
struct TokenSlice {
  uint4 chunks[Tokens / 8][kSliceChunks];

  __device__ void load(const Matmul& problem, std::int64_t first_token, int slice) {
    const int lane = threadIdx.x % kWarpSize;
    const int column = slice * kSliceDepth + lane % 4 * 8;
#pragma unroll
    for (int i = 0; i < Tokens / 8; ++i) {
      const std::int64_t token = first_token + 8 * i + lane / 4;
      const int left = token < problem.m ? static_cast<int>(problem.k) - column : 0;
      const auto* source =
          reinterpret_cast<const uint4*>(static_cast<const std::uint16_t*>(problem.a.data) +
                                         token * problem.a.row_stride + column);
#pragma unroll
      for (int chunk = 0; chunk < kSliceChunks; ++chunk)
        chunks[i][chunk] = chunk * kChunkDepth < left ? source[4 * chunk] : uint4{};
    }
  }
};

template <class Half, class Decoder, int Tokens>
__device__ void multiply_chunk(const Decoder& decoder, const std::uint32_t (&words)[2],
                               Factors factors, const TokenSlice<Tokens>& tokens, int chunk,
                               float (&sums)[Tokens / 8][4]) {
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    std::uint32_t weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      weights[i] = decoder.decode(decoder.entry(words[i % 2], 2 * step + i / 2), i % 2, factors);
#pragma unroll
    for (int i = 0; i < Tokens / 8; ++i) {
      const uint4& b = tokens.chunks[i][chunk];
      ptx::mma(Half{}, sums[i], weights, step == 0 ? b.x : b.z, step == 0 ? b.y : b.w);
    }
  }
}

// Meanwhile fetches the scales of `next`, the tile that follows. They are asked for ahead of the
// weights that `take` asks for, which are needed later.
template <class Half, int UnitChunks, class Decoder, int Tokens, class Take>
__device__ void multiply_tile(Decoder& decoder, Take take, const TokenSlice<Tokens>& tokens,
                              Step tile, Step next, float (&sums)[Tokens / 8][4]) {
  constexpr int kWindowChunks = kWindowUnits * UnitChunks;
  TileCodes codes;
  Factors factors;
#pragma unroll
  for (int chunk = 0; chunk < kSliceChunks; ++chunk) {
    if (chunk % kWindowChunks == 0) {
      decoder.enter_window();
      if (chunk + kWindowChunks < kSliceChunks) {
        decoder.fetch_window(tile.channel, tile.slice * kSliceChunks + chunk + kWindowChunks);
      } else {
        decoder.fetch_window(next.channel, next.slice * kSliceChunks);
      }
    }
    if (chunk == 0) codes = take();
    if (chunk % UnitChunks == 0) factors = decoder.factors(chunk / UnitChunks);
    multiply_chunk<Half>(decoder, codes.words[chunk], factors, tokens, chunk, sums);
  }
}

__device__ void prefetch_bias(const Matmul& problem, std::int64_t channel) {
  const Matrix& bias = problem.bias;
  if (bias.data == nullptr || channel >= problem.n) return;
  const int bytes = bias.dtype == DType::Float32 ? 4 : 2;
  ptx::prefetch_to_l1(static_cast<const char*>(bias.data) + bias.offset(0, channel) * bytes);
}

// A lane for each channel, and a warp for each token in turn.
template <int Tokens>
__device__ void write_group(const Matmul& problem,
                            const SumTile<float, kSlicedChannels, Tokens>* parts, TileOrigin origin,
                            int end_channel) {
  const int warps = blockDim.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const std::int64_t channel = origin.channel + lane;
  const int tokens = smaller<std::int64_t>(problem.m - origin.token, Tokens);
#pragma unroll 1
  for (int token = warp_index(); token < tokens; token += warps) {
    float total = 0;
#pragma unroll
    for (int part = 0; part < kSlicedMaxWarps; ++part) {
      if (part < warps) total += reinterpret_cast<const float*>(parts[part].quads[token])[lane];
    }
    if (channel < end_channel) {
      store_float(problem.out.data, problem.out.dtype,
                  problem.out.offset(origin.token + token, channel),
                  total + problem.bias_at(channel));
    }
  }
}

// Blocks share out the tiles of channels; the first few take one more.
struct Shares {
  unsigned tiles;
  unsigned longer;

  __device__ int first_channel(unsigned share) const {
    return (share * tiles + smaller(share, longer)) * kTileChannels;
  }
};

template <class Half, bool ZeroPoints, int Tokens>
__global__ void __launch_bounds__(kSlicedMaxWarps* kWarpSize, 1)
    sliced_matmul(const __grid_constant__ Matmul problem, const Shares shares) {
  using Part = SumTile<float, kSlicedChannels, Tokens>;
  static_assert(sizeof(Part) == sum_tile_bytes(kSlicedChannels, Tokens));
  extern __shared__ __align__(1024) char shared_memory[];
  const int warps = blockDim.x / kWarpSize;
  const int warp = warp_index();
  const int slices = (static_cast<unsigned>(problem.k) + kSliceDepth - 1) / kSliceDepth;
  const int first_channel = shares.first_channel(blockIdx.y);
  const int end_channel = smaller<int>(shares.first_channel(blockIdx.y + 1), problem.n);
  const std::int64_t first_token = std::int64_t{blockIdx.x} * Tokens;

  char* rings = shared_memory + sizeof(DecodeTables);
  Part* parts = reinterpret_cast<Part*>(rings + warps * kSlicedWarpBytes);
  FourBitDecoder<Half, ZeroPoints> decoder(problem,
                                           *reinterpret_cast<DecodeTables*>(shared_memory));
  WarpRing ring(problem, rings + warp * kSlicedWarpBytes, end_channel);
  TokenSlice<Tokens> tokens;

  admit_next_kernel();
  touch_parameters(problem);
  ring.prefetch({first_channel, warp});
  decoder.build_pairs(blockDim.x);
  await_previous_kernel();

  decoder.copy_nested_table(blockDim.x);
  decoder.fetch_window(first_channel, warp * kSliceChunks);
  ring.fill({first_channel, warp}, 0);
  ring.fill({first_channel, warp}, 1);
  tokens.load(problem, first_token, warp);
  ptx::await_copies<kGroupTiles>();
  __syncthreads();

#pragma unroll 1
  for (int group = first_channel; group < end_channel; group += kSlicedChannels) {
    if (warp == 0) prefetch_bias(problem, group + threadIdx.x);
    float sums[kGroupTiles][Tokens / 8][4] = {};
    decoder.with_unit_chunks([&]<int UnitChunks>(std::integral_constant<int, UnitChunks>) {
#pragma unroll 1
      for (int slice = warp; slice < slices; slice += warps) {
        const Step next = slice + warps < slices ? Step{group, slice + warps}
                                                 : Step{group + kSlicedChannels, warp};
        const Step second{group + kTileChannels, slice};
        const bool has_second = second.channel < end_channel;
        multiply_tile<Half, UnitChunks>(
            decoder, [&] { return ring.take(0, next); }, tokens, {group, slice},
            has_second ? second : next, sums[0]);
        if (has_second) {
          multiply_tile<Half, UnitChunks>(
              decoder, [&] { return ring.take(1, next); }, tokens, second, next, sums[1]);
        } else {
          ptx::commit_copies();  // only the last group lacks one, so the slot has no more use
        }
        if (next.slice != slice && next.channel < end_channel)
          tokens.load(problem, first_token, next.slice);
      }
    });

    if (group != first_channel) __syncthreads();  // the last sums have been read
#pragma unroll
    for (int tile = 0; tile < kGroupTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Tokens / 8; ++i)
        parts[warp].store(tile * kTileChannels, 8 * i, sums[tile][i]);
    }
    __syncthreads();
    write_group(problem, parts, {first_token, group}, end_channel);
  }
}

template <class Half, bool ZeroPoints, int Tokens>
void launch_sliced(const Matmul& problem, const MatmulPlan& plan, Queue queue) {
  const unsigned token_tiles = ceil_div(problem.m, Tokens);
  const unsigned tiles = ceil_div(problem.n, kTileChannels);
  const unsigned resident = hardware(queue.device).multiprocessors * plan.resident_blocks;
  const unsigned shares = clamped(resident / token_tiles, 1U, tiles);
  launch<sliced_matmul<Half, ZeroPoints, Tokens>>(
      {dim3(token_tiles, shares), plan.splits * kWarpSize, shared_bytes(problem, plan)}, queue,
      problem, Shares{tiles / shares, tiles % shares});
}

}  // namespace

void run_four_bit_sliced(const Matmul& problem, const MatmulPlan& plan, Queue queue) {
  dispatch_decoder(problem, [&]<class Half, class ZeroPoints>(Half, ZeroPoints) {
    plan.tokens == 8 ? launch_sliced<Half, ZeroPoints::value, 8>(problem, plan, queue)
                     : launch_sliced<Half, ZeroPoints::value, 16>(problem, plan, queue);
  });
}

}  // namespace narrowbit::cuda
