// The operations of ops/rounding.hpp. There is at least one input and one output.
#pragma once

#include <cstdint>

namespace narrowbit {

struct ScaleSearch {
  static constexpr int kCandidates = 21;

  std::int64_t groups = 0;
  std::int64_t group_size = 0;
  std::int64_t outputs = 0;
  const float* weight = nullptr;
  const float* importance = nullptr;
  float* scales = nullptr;
  float* errors = nullptr;
};

struct CompensatedRounding {
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  const float* weight = nullptr;
  const float* steps = nullptr;
  const float* feedback = nullptr;
  float* errors = nullptr;
  std::int8_t* codes = nullptr;
};

}  // namespace narrowbit
