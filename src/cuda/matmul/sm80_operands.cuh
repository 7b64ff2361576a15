// How mma.sync multiplies each pair of formats, 64 values of K at a time.
//
// A dot product does not care in what order K comes, if both sides agree. So each lane takes 16
// neighbouring values, which makes its loads 16 bytes wide and needs no ldmatrix.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/mma.cuh"

namespace narrowbit::cuda {

template <int Count>
struct alignas(16) Words {
  std::uint32_t at[Count];
};

struct Int8Operands {
  using Sum = std::int32_t;
  static constexpr int kTokenBytes = 1;

  struct Weights {
    std::uint32_t steps[2][4];
  };
  using Tokens = Words<4>;

  __device__ static Weights weights(const Words<4>& top, const Words<4>& bottom) {
    return {{{top.at[0], bottom.at[0], top.at[1], bottom.at[1]},
             {top.at[2], bottom.at[2], top.at[3], bottom.at[3]}}};
  }

  __device__ static Tokens tokens(const Words<4>& stored) { return stored; }

  __device__ static void multiply(Sum (&sums)[4], const Weights& weights, const Tokens& tokens) {
    ptx::mma(Int8{}, sums, weights.steps[0], tokens.at[0], tokens.at[1]);
    ptx::mma(Int8{}, sums, weights.steps[1], tokens.at[2], tokens.at[3]);
  }
};

// Weights are decoded to 16 bits. fp8 tokens are too, and fp32 ones are cut into three bf16 terms;
// both are exact.
template <class Token, class Code>
struct DecodedOperands {
  using Sum = float;
  static constexpr int kTokenBytes = sizeof(typename Token::Storage);
  static constexpr int kTerms = std::is_same_v<Token, Float32> ? 3 : 1;
  using Half = std::conditional_t<std::is_same_v<Token, Float16> || std::is_same_v<Token, Fp8>,
                                  Float16, BFloat16>;

  struct Weights {
    std::uint32_t steps[4][4];
  };
  struct Tokens {
    std::uint32_t pairs[kTerms][8];
  };

  __device__ static Weights weights(const Words<4>& top, const Words<4>& bottom) {
    Weights decoded;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::decode_fragment<Code, Half>(top.at[i], bottom.at[i], decoded.steps[i]);
    return decoded;
  }

  __device__ static Tokens tokens(const Words<4 * kTokenBytes>& stored) {
    Tokens decoded;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (kTokenBytes == 1) {
        decoded.pairs[0][i] = i % 2 == 0 ? ptx::decode_pair<Fp8, Half, false>(stored.at[i / 2])
                                         : ptx::decode_pair<Fp8, Half, true>(stored.at[i / 2]);
      } else if constexpr (kTokenBytes == 2) {
        decoded.pairs[0][i] = stored.at[i];
      } else {
        float2 rest{float_from_bits(stored.at[2 * i]), float_from_bits(stored.at[2 * i + 1])};
#pragma unroll
        for (auto& term : decoded.pairs) {
          term[i] = ptx::leading_halves(rest.x, rest.y);
          const float2 taken = ptx::unpack_pair<BFloat16>(term[i]);
          rest = {rest.x - taken.x, rest.y - taken.y};
        }
      }
    }
    return decoded;
  }

  __device__ static void multiply(Sum (&sums)[4], const Weights& weights, const Tokens& tokens) {
#pragma unroll
    for (int term = kTerms - 1; term >= 0; --term) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma(Half{}, sums, weights.steps[i], tokens.pairs[term][2 * i],
                 tokens.pairs[term][2 * i + 1]);
      }
    }
  }
};

}  // namespace narrowbit::cuda
