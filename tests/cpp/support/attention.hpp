// A call of attention, and its comparison with the same in doubles.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "narrowbit/attention.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {

struct AttentionSizes {
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t channels = 24;
  std::int64_t value_channels = channels;
  std::int64_t query_heads = 1;
  std::int64_t key_heads = query_heads;
  std::int64_t batch = 1;
};

// Operands start as noise of unit variance, and tests change what they need.
struct AttentionCase {
  explicit AttentionCase(const AttentionSizes& sizes, DType dtype = DType::Float32,
                         Layout layout = Layout::Dense);

  void run() const;
  // Runs. Each result must be near the exact one, given the size of the values that it averages,
  // and so must each log-sum-exp. Keys whose weight is exactly 0 may hold anything.
  [[nodiscard]] testing::AssertionResult is_near_exact() const;

  AttentionSizes sizes;
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor out;
  Tensor log_sum_exp;
  std::optional<Tensor> mask;              // of four dimensions
  std::vector<std::int64_t> query_starts;  // packed unless empty
  std::vector<std::int64_t> key_starts;
  AttentionOptions options;
};

}  // namespace narrowbit::test
