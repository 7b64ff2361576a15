#include "cuda/matmul/tensor_map.hpp"

#include <stdexcept>
#include <string>

#include "cuda/device.hpp"

namespace narrowbit::cuda {

CUtensorMap swizzled_tile_map(const Matrix& matrix, std::int64_t rows, std::int64_t columns,
                              int tile_rows, int tile_bytes) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const int bytes = element_bytes(matrix.dtype);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = matrix.row_stride * bytes;
  const cuuint32_t tile[] = {static_cast<cuuint32_t>(tile_bytes / bytes),
                             static_cast<cuuint32_t>(tile_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
             matrix.data, sizes, &row_bytes, tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             tile_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA failed while describing a " + std::to_string(rows) + " x " +
                             std::to_string(columns) + " matrix: driver error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace narrowbit::cuda
