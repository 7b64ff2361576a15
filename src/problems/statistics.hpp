// The reductions of narrowbit/statistics.hpp. There is at least one row, and except for RowSums at
// least one column.
#pragma once

#include <cstdint>

#include "problems/matrix.hpp"

namespace narrowbit {

struct ColumnAmax {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Matrix input;
  float* amax = nullptr;
};

struct SquaredError {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Matrix candidate;
  Matrix reference;
  double* sums = nullptr;
};

struct RowSums {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Matrix codes;
  std::int32_t* sums = nullptr;
};

}  // namespace narrowbit
