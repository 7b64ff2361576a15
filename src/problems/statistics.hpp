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

// A row is one position of a text, and a column one token of the vocabulary.
struct LogitComparison {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Matrix reference;
  Matrix candidate;
  const std::int64_t* targets = nullptr;
  double* figures = nullptr;        // [rows, 3]
  std::int64_t* choices = nullptr;  // [rows, 2]
};

struct RowSums {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Matrix codes;
  std::int32_t* sums = nullptr;
};

}  // namespace narrowbit
