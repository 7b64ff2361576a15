// LogitSums::add on vectors of doubles. kernels/table.hpp has the contract.
#pragma once

#include <cstdint>

#include "cpu/simd/vector.hpp"
#include "problems/logit_sums.hpp"

namespace narrowbit::cpu {

template <class Lane, int Count>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores a dependent size in an alias
  typedef Lane Type __attribute__((vector_size(Count * sizeof(Lane))));
};

template <class V>
class LogitAdder {
 public:
  static void add(const float* reference, const float* candidate, std::int64_t count,
                  LogitSums& sums) {
    const double reference_top = sums.reference.top;
    const double candidate_top = sums.candidate.top;
    Doubles reference_total{};
    Doubles candidate_total{};
    Doubles gap{};
    std::int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const auto expected = __builtin_convertvector(load<Narrow>(reference + i), Doubles);
      const auto found = __builtin_convertvector(load<Narrow>(candidate + i), Doubles);
      const Doubles weight = weights(expected - reference_top);
      reference_total += weight;
      candidate_total += weights(found - candidate_top);
      gap += weight == 0 ? Doubles{} : weight * (expected - found);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      sums.reference.total += reference_total[lane];
      sums.candidate.total += candidate_total[lane];
      sums.gap += gap[lane];
    }
    for (; i < count; ++i) sums.add(reference[i], candidate[i]);
  }

 private:
  static constexpr int kLanes = V::kLanes / 2;
  using Narrow = typename VectorOf<float, kLanes>::Type;
  using Doubles = typename VectorOf<double, kLanes>::Type;
  using Words = typename VectorOf<std::uint64_t, kLanes>::Type;

  // softmax_weight, within 1e-12.
  static NARROWBIT_INLINE Doubles weights(Doubles x) {
    constexpr double kLn2 = 0.6931471805599453;
    constexpr double kBiasedShift = 0x1.8p52 + 1023;  // leaves a whole number in the lowest bits
    constexpr double kFactorials[] = {1, 1, 2, 6, 24, 120, 720, 5040, 40320, 362880};
    const Doubles shifted = x * (1 / kLn2) + kBiasedShift;
    const Doubles rest = x - (shifted - kBiasedShift) * kLn2;
    auto series = splat<Doubles>(1 / (10 * kFactorials[9]));
#pragma GCC unroll 10
    for (int power = 9; power >= 0; --power) series = series * rest + 1 / kFactorials[power];
    const auto whole = reinterpret_cast<Doubles>(reinterpret_cast<Words>(shifted) << 52);
    return x < kLeastLogWeight ? Doubles{} : series * whole;
  }
};

}  // namespace narrowbit::cpu
