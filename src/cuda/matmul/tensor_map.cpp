#include "cuda/matmul/tensor_map.hpp"

#include <array>
#include <stdexcept>
#include <string>

#include "cuda/device.hpp"

namespace narrowbit::cuda {
namespace {

// In elements. The first axis is the columns.
struct Axis {
  std::int64_t size;
  std::int64_t stride;
  int tile;
};

template <std::size_t Rank>
CUtensorMap describe(const Matrix& matrix, const std::array<Axis, Rank>& axes) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const int bytes = element_bytes(matrix.dtype);
  std::array<cuuint64_t, Rank> sizes{};
  std::array<cuuint64_t, Rank> strides{};
  std::array<cuuint32_t, Rank> tile{};
  std::array<cuuint32_t, Rank> steps{};
  for (std::size_t i = 0; i < Rank; ++i) {
    sizes[i] = axes[i].size, strides[i] = axes[i].stride * bytes;
    tile[i] = axes[i].tile, steps[i] = 1;
  }
  CUtensorMap map;
  const CUresult status =
      encode(&map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
             Rank, matrix.data, sizes.data(), strides.data() + 1, tile.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             axes[0].tile * bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA failed while describing a matrix of " +
                             std::to_string(axes[0].size) + " columns: driver error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace

CUtensorMap swizzled_tile_map(const Matrix& matrix, std::int64_t rows, std::int64_t columns,
                              int tile_rows, int tile_bytes) {
  return describe(matrix, std::array{Axis{columns, 1, tile_bytes / element_bytes(matrix.dtype)},
                                     Axis{rows, matrix.row_stride, tile_rows}});
}

CUtensorMap interleaved_tile_map(const Matrix& matrix, std::int64_t rows, std::int64_t columns,
                                 int tile_rows) {
  return describe(
      matrix, std::array{Axis{columns, 1, 128 / element_bytes(matrix.dtype)},
                         Axis{8, matrix.row_stride, 8}, Axis{2, rows / 2 * matrix.row_stride, 2},
                         Axis{rows / 16, 8 * matrix.row_stride, tile_rows / 16}});
}

}  // namespace narrowbit::cuda
