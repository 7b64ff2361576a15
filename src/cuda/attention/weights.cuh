// A lane's softmax weights, as the A operand of the product with the values. `set` takes them as
// floats, and `set_powers` as 2^(sum * scale + shift), with a scale and a shift for each row.
#pragma once

#include "cuda/attention/softmax.cuh"

namespace narrowbit::cuda {

template <class Half>
struct HalfWeights {
  std::uint32_t steps[kTileKeys / 16][4];

  __device__ void set(const float (&weights)[kLaneScores]) {
#pragma unroll
    for (int i = 0; i < kLaneScores / 2; ++i)
      steps[i / 4][i % 4] = ptx::pack_pair<Half>(weights[2 * i], weights[2 * i + 1]);
  }

  __device__ void set_powers(const std::int32_t (&sums)[kLaneScores], const float (&scales)[2],
                             const float (&shifts)[2]) {
    float weights[kLaneScores];
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i)
      weights[i] =
          ptx::fast_exp2(fmaf(static_cast<float>(sums[i]), scales[i / 2 % 2], shifts[i / 2 % 2]));
    set(weights);
  }
};

struct Fp8Weights {
  // Word 2q + h has keys 4q to 4q + 3 of row h.
  static constexpr int kWords = kLaneScores / 4;

  std::uint32_t steps[kWords / 4][4];

  __device__ void set(const float (&weights)[kLaneScores]) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      float four[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = weights[index(word, i)];
      steps[word / 4][word % 4] = ptx::pack_codes(Fp8{}, four);
    }
  }

  // An fp8 code is its value's logarithm in eighths of an octave, give or take half a code. So
  // rounding the exponent gives a code with no exponential, at an error of 3.1% in place of 2.6%.
  // Half of the keys go that way, beside the others' exponentials; all would be too coarse.
  __device__ void set_powers(const std::int32_t (&sums)[kLaneScores], const float (&scales)[2],
                             const float (&shifts)[2]) {
    // The code of 1, less the mean gap between a straight mantissa and the curve of 2^x.
    constexpr float kCodeOffset = 56 - 0.46F;
#pragma unroll
    for (int word = 0; word < kWords / 2; ++word) {
      const int other = word + kWords / 2;
      float powers[4], codes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        powers[i] = ptx::fast_exp2(
            fmaf(static_cast<float>(sums[index(word, i)]), scales[word % 2], shifts[word % 2]));
      const float shift = fmaf(8, shifts[word % 2], kCodeOffset);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        codes[i] = fmaf(static_cast<float>(sums[index(other, i)]), 8 * scales[word % 2], shift);
      steps[word / 4][word % 4] = ptx::pack_codes(Fp8{}, powers);
      steps[other / 4][other % 4] = ptx::pack_bytes(codes);
    }
  }

 private:
  __device__ static constexpr int index(int word, int key) {
    return score_index(word % 2, word / 2 * 4 + key);
  }
};

}  // namespace narrowbit::cuda
