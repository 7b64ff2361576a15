// The online softmax of a lane's two rows, a tile at a time. Element 4j + 2h + e of a tile's sums
// belongs to row h and to the lane's key 2j + e.
#pragma once

#include "cuda/attention/queries.cuh"

namespace narrowbit::cuda {

inline constexpr int kLaneScores = 2 * kLaneKeys;

__device__ constexpr int score_index(int half, int key) { return key / 2 * 4 + 2 * half + key % 2; }

__device__ inline int own_first_key(int tile) { return tile * kTileKeys + quad_lane() * kLaneKeys; }

// Adds the mask's biases to a lane's scores.
class MaskReader {
 public:
  __device__ MaskReader(const Attention& problem, const QueryBlock& block, int tile)
      : mask_(problem.mask), block_(block), first_key_(own_first_key(tile)) {}

  __device__ void add_to(float (&scores)[kLaneScores]) const {
    if (mask_.dtype == DType::UInt8) return add_from<std::uint8_t>(scores);
    mask_.dtype == DType::Float32 ? add_from<float>(scores) : add_from<std::uint16_t>(scores);
  }

  __device__ void prefetch() const {
    if (first_key_ >= block_.keys) return;
    const int bytes = mask_.dtype == DType::UInt8 ? 1 : mask_.dtype == DType::Float32 ? 4 : 2;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      ptx::prefetch_to_l1(static_cast<const char*>(mask_.data) + offset(half) * bytes);
  }

 private:
  __device__ std::int64_t offset(int half) const {
    const int query = block_.first_query + smaller(own_query(half), block_.queries - 1);
    return mask_.offset(block_.batch, block_.head, query, first_key_);
  }

  template <class Element>
  __device__ void add_from(float (&scores)[kLaneScores]) const {
    constexpr int kRun = 16 / sizeof(Element);
    struct alignas(16) Run {
      Element at[kRun];
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Element* row = static_cast<const Element*>(mask_.data) + offset(half);
      const int count = block_.keys - first_key_;
      const auto add = [&](int key, Element element) {
        add_one(scores[score_index(half, key)], element);
      };
      if (mask_.channel_stride == 1 && count >= kLaneKeys &&
          reinterpret_cast<std::uintptr_t>(row) % sizeof(Run) == 0) {
#pragma unroll
        for (int first = 0; first < kLaneKeys; first += kRun) {
          const Run run = *reinterpret_cast<const Run*>(row + first);
#pragma unroll
          for (int i = 0; i < kRun; ++i) add(first + i, run.at[i]);
        }
      } else {
#pragma unroll
        for (int key = 0; key < kLaneKeys; ++key, row += mask_.channel_stride)
          add(key, key < count ? *row : Element{});
      }
    }
  }

  __device__ static void add_one(float& score, std::uint8_t visible) {
    score = visible != 0 ? score : minus_infinity();
  }
  __device__ static void add_one(float& score, float bias) { score += base_two_bias(bias); }
  __device__ void add_one(float& score, std::uint16_t bias) const {
    add_one(score, mask_.dtype == DType::Float16 ? Float16::decode(bias) : BFloat16::decode(bias));
  }

  const HeadTensor& mask_;
  const QueryBlock& block_;
  int first_key_;
};

// Weights are relative to their own tile's largest, not to the row's so far. So the tiles after a
// dominant key keep all of fp8's range, and their many small weights still count.
class Softmax {
 public:
  // A tile's largest weight is 2^8: exact in fp8, and with room above it for rounding.
  static constexpr float kTopExponent = 8;

  // What a tile needs besides its sums, and so can be ready before them.
  struct Terms {
    float scales[2];
    float floors[2];
    bool is_plain;
  };

  float query_scales[2];

  // `totals` are the sums of the weights so far.
  __device__ Terms terms(float key_scale, const float (&totals)[2], bool is_plain) const {
    Terms terms;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      terms.scales[half] = query_scales[half] * key_scale;
      // A float's bits are its logarithm, near enough.
      const float bits = static_cast<float>(static_cast<int>(bits_of(totals[half])));
      terms.floors[half] = references_[half] + fmaf(bits, 0x1p-23F, -127 - kMaxTotalExponent);
    }
    // Above 1, scores can be so large that an FMA's product is far from its rounded maximum.
    terms.is_plain = __all_sync(kWholeWarp, is_plain & terms.scales[0] <= 1 & terms.scales[1] <= 1);
    return terms;
  }

  // Fills `weights`, which are a kernel's operand. What was summed before must be multiplied by
  // `decays`.
  template <class Weights>
  __device__ void weigh(const Attention& problem, const QueryBlock& block, int tile, bool is_mixed,
                        const Terms& terms, const std::int32_t (&sums)[kLaneScores],
                        float (&decays)[2], Weights& weights) {
    if (terms.is_plain) {
      find_references(sums, terms, decays);
      weights.set_powers(sums, terms.scales, {-exponent(0), -exponent(1)});
    } else {
      float scores[kLaneScores];
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i)
        scores[i] = static_cast<float>(sums[i]) * terms.scales[i / 2 % 2];
      if (is_mixed) MaskReader(problem, block, tile).add_to(scores);
      if (tile >= block.tiles_whole_from(own_query(0) / 16 * 16))
        hide_beyond_edge(block, own_first_key(tile), scores);
      weigh_scores(terms, decays, scores);
      weights.set(scores);
    }
  }

  // Sums are in units of 2^this. Rounding up keeps the weights of huge scores in range.
  __device__ float exponent(int half) const { return __fadd_ru(references_[half], -kTopExponent); }

 private:
  // A reference drops only so far that the total stays near 2^this, and so finite.
  static constexpr float kMaxTotalExponent = 40;

  __device__ float move_reference(int half, float lane_maximum, const Terms& terms) {
    const float previous = references_[half];
    references_[half] = combine_quad(fmaxf(lane_maximum, terms.floors[half]),
                                     [](float a, float b) { return fmaxf(a, b); });
    return ptx::fast_exp2(previous - references_[half]);
  }

  __device__ void find_references(const std::int32_t (&sums)[kLaneScores], const Terms& terms,
                                  float (&decays)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      std::int32_t maxima[2];  // two chains of three-way maxima
#pragma unroll
      for (int key = 0; key < kLaneKeys; key += 2) {
        const std::int32_t pair =
            max(sums[score_index(half, key)], sums[score_index(half, key + 1)]);
        maxima[key / 2 % 2] = key < 4 ? pair : max(maxima[key / 2 % 2], pair);
      }
      decays[half] = move_reference(
          half, static_cast<float>(max(maxima[0], maxima[1])) * terms.scales[half], terms);
    }
  }

  __device__ static void hide_beyond_edge(const QueryBlock& block, int first_key,
                                          float (&scores)[kLaneScores]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int seen = smaller(block.diagonal + own_query(half) + 1, block.keys) - first_key;
#pragma unroll
      for (int key = 0; key < kLaneKeys; ++key) {
        if (key >= seen) scores[score_index(half, key)] = minus_infinity();
      }
    }
  }

  __device__ void weigh_scores(const Terms& terms, float (&decays)[2],
                               float (&scores)[kLaneScores]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float maximum = minus_infinity();
#pragma unroll
      for (int key = 0; key < kLaneKeys; ++key)
        maximum = fmaxf(maximum, scores[score_index(half, key)]);
      decays[half] = move_reference(half, maximum, terms);
    }
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i)
      scores[i] = ptx::fast_exp2(scores[i] - exponent(i / 2 % 2));
  }

  // Finite, so that a row with nothing to see yet gets weights of 0, and not NaN.
  float references_[2] = {-kMaxFloat, -kMaxFloat};
};

}  // namespace narrowbit::cuda
