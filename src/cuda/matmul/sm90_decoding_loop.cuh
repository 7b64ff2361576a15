// The main loop for 16-bit tokens. Weights are decoded to their format in registers, half a stage
// at a time, while the MMAs of the previous half run.
#pragma once

#include <cstdint>

#include "cuda/ptx/sm90_wgmma.cuh"

namespace narrowbit::cuda {

// The A operands of four MMAs.
using HalfStage = std::uint32_t[4][4];

// Calls `prepare(block)` before it waits for a stage, and then `decode(block, half, weights)`.
template <class Half, class Ring, class Sums, class Prepare, class Decode>
__device__ void multiply_decoded(Ring& ring, int blocks, Sums& sums, Prepare prepare,
                                 Decode decode) {
  HalfStage weights[2];
  int running = -1;
  ptx::pin(sums);
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
    prepare(block);
    ring.await_filled();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      decode(block, half, weights[half]);
#pragma unroll
      for (auto& fragment : weights[half]) ptx::pin(fragment);
      const auto tokens = ptx::SharedTile::swizzled(ring.tokens(half));
      ptx::begin_wgmmas();
#pragma unroll
      for (int step = 0; step < 4; ++step)
        ptx::wgmma(Half{}, sums, weights[half][step], tokens.step(step), true);
      ptx::commit_wgmmas();
      ptx::await_wgmmas<1>();
      if (half == 0 && running >= 0) ring.release(running);
    }
    running = ring.advance();
  }
  ptx::await_wgmmas<0>();
  ptx::pin(sums);
  ring.release(running);
}

}  // namespace narrowbit::cuda
