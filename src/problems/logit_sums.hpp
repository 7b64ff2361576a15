// The running sums of a LogitComparison over part of a row. They are fp64, because a small KL
// divergence is the difference of terms that are thousands of times larger.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/floats.hpp"
#include "problems/statistics.hpp"

namespace narrowbit {

// e^x counts as 0 below this, which keeps the sums clear of subnormals.
inline constexpr double kLeastLogWeight = -600;

NARROWBIT_INLINE double softmax_weight(double shifted_logit) {
  return shifted_logit < kLeastLogWeight ? 0 : std::exp(shifted_logit);
}

// One model's softmax.
struct SoftmaxSums {
  float top = -kMaxFloat;   // finite, so that a logit of -inf weighs 0 and is not NaN
  std::int64_t choice = 0;  // the first column that has `top`
  double total = 0;         // of e^(logit - top)

  // Returns the factor that `total` was multiplied by.
  NARROWBIT_INLINE double raise(float logit, std::int64_t column) {
    if (logit == top) choice = smaller(choice, column);
    if (!(logit > top)) return 1;
    const double factor = softmax_weight(static_cast<double>(top) - logit);
    top = logit, choice = column, total *= factor;
    return factor;
  }

  [[nodiscard]] NARROWBIT_INLINE double shifted(float logit) const {
    return static_cast<double>(logit) - top;
  }
};

struct LogitSums {
  SoftmaxSums reference;
  SoftmaxSums candidate;
  double gap = 0;  // of the reference's weight times (its logit - the candidate's)

  NARROWBIT_INLINE void raise_reference(float logit, std::int64_t column) {
    const double factor = reference.raise(logit, column);
    gap = factor == 0 ? 0 : gap * factor;
  }

  // Neither logit may be above its top.
  NARROWBIT_INLINE void add(float reference_logit, float candidate_logit) {
    const double weight = softmax_weight(reference.shifted(reference_logit));
    reference.total += weight;
    candidate.total += softmax_weight(candidate.shifted(candidate_logit));
    if (weight != 0) gap += weight * (static_cast<double>(reference_logit) - candidate_logit);
  }

  NARROWBIT_INLINE void merge(LogitSums other) {
    raise_reference(other.reference.top, other.reference.choice);
    other.raise_reference(reference.top, reference.choice);
    candidate.raise(other.candidate.top, other.candidate.choice);
    other.candidate.raise(candidate.top, candidate.choice);
    reference.total += other.reference.total;
    candidate.total += other.candidate.total;
    gap += other.gap;
  }

  // For sums that cover the whole row.
  NARROWBIT_INLINE void write(const LogitComparison& problem, std::int64_t row) const {
    const std::int64_t target = problem.targets[row];
    const auto loss = [&](const SoftmaxSums& sums, const Matrix& logits) -> double {
      if (target < 0 || target >= problem.columns) return quiet_nan();
      return std::log(sums.total) -
             sums.shifted(load_float(logits.data, logits.dtype, logits.offset(row, target)));
    };
    const double divergence = gap / reference.total + reference.shifted(candidate.top) +
                              std::log(candidate.total / reference.total);
    double* figures = problem.figures + row * 3;
    figures[0] = loss(reference, problem.reference);
    figures[1] = loss(candidate, problem.candidate);
    figures[2] = larger(divergence, 0.0);
    problem.choices[row * 2] = reference.choice;
    problem.choices[row * 2 + 1] = candidate.choice;
  }
};

}  // namespace narrowbit
