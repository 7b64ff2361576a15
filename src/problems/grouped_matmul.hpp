// A product in which each row chooses its weight among those of several experts.
#pragma once

#include <cstdint>

#include "problems/matmul.hpp"

namespace narrowbit {

inline constexpr std::int64_t kMaxExperts = 4096;
inline constexpr std::int64_t kMaxRoutedRows = std::int64_t{1} << 30;

// out[r] = a[r / routes] * weight[expert of r]^T, with the arithmetic of Matmul. A row whose id is
// not an expert's becomes 0.
//
// In `stack`, m counts the rows of `out`, and n the rows of all experts' weights, one expert after
// another, as do the weight's scales and the bias. It is not 4-bit, and has no zero points.
struct GroupedMatmul {
  Matmul stack;
  std::int64_t experts = 0;
  std::int64_t routes = 1;
  const void* ids = nullptr;  // contiguous [m]
  DType id_dtype = DType::Int64;
  void* workspace = nullptr;  // aligned to kWorkspaceAlignment; null on a CPU

  static constexpr int kWorkspaceAlignment = 256;

  [[nodiscard]] NARROWBIT_INLINE std::int64_t channels() const { return stack.n / experts; }

  // `experts` for an id that is out of range.
  [[nodiscard]] NARROWBIT_INLINE int expert_of(std::int64_t row) const {
    const std::int64_t id = id_dtype == DType::Int32 ? static_cast<const std::int32_t*>(ids)[row]
                                                     : static_cast<const std::int64_t*>(ids)[row];
    return static_cast<int>(id >= 0 && id < experts ? id : experts);
  }
};

}  // namespace narrowbit
