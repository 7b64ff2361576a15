#include "ops/operands.hpp"

#include <array>
#include <string>

#include "narrowbit/matmul.hpp"
#include "narrowbit/quantized_matrix.hpp"

namespace narrowbit::ops {

static_assert(kBlockSize == 1 << kBlockShift);

SizedMatrix as_matrix(const Argument& argument) {
  const TensorView& view = argument.rank(1, kMaxRank).view();
  const int last = view.rank - 1;
  SizedMatrix sized{1, view.shape[last], {view.data, view.dtype, 0, view.strides[last]}};
  // The stride of an axis of size 1 means nothing, so give it the one that kernels like best.
  if (sized.columns <= 1) sized.matrix.column_stride = 1;
  sized.matrix.row_stride = round_up(sized.columns, 16);
  for (int axis = last - 1; axis >= 0; --axis) {
    if (view.shape[axis] == 1) continue;
    if (sized.rows == 1) {
      sized.matrix.row_stride = view.strides[axis];
    } else if (view.strides[axis] != sized.rows * sized.matrix.row_stride && view.numel() != 0) {
      argument.fail_shape("strides that let its leading dimensions be viewed as one");
    }
    sized.rows *= view.shape[axis];
  }
  return sized;
}

ScaleGrid as_scale_grid(const Argument& scales, const SizedMatrix& codes) {
  scales.dtype(DType::Float32);
  ScaleGrid grid{static_cast<const float*>(scales->data)};
  if (scales->numel() == 1) return grid;
  const std::int64_t blocks = ceil_div(codes.columns, kBlockSize);
  const std::int64_t block_rows = ceil_div(codes.rows, kBlockSize);
  if (scales->rank == 1 || scales->rank == 2) {
    const std::int64_t height = scales->shape[0];
    const std::int64_t width = scales->rank == 2 ? scales->shape[1] : 1;
    const bool by_row = height == codes.rows && (width == 1 || width == blocks);
    const bool by_block = scales->rank == 2 && height == block_rows && width == blocks;
    if (by_row || by_block) {
      if (scales->numel() == 0) return {};
      grid.row_stride = scales->strides[0];
      grid.block_stride = width > 1 ? scales->strides[1] : 0;
      grid.row_shift = by_row ? 0 : kBlockShift;
      return grid;
    }
  }
  scales.fail_shape("one element, " + shape_text(std::array{codes.rows, std::int64_t{1}}) +
                    " (per row), " + shape_text(std::array{codes.rows, blocks}) +
                    " (per 128 columns) or " + shape_text(std::array{block_rows, blocks}) +
                    " (per 128x128 block)");
}

IntegerVector as_zero_points(const Argument& zero_points, const Argument& codes,
                             std::int64_t rows) {
  zero_points.dtype(DType::Int32);
  if (codes->dtype != DType::Int8) {
    codes.fail("dtype " + to_string(codes->dtype), "int8 to have zero points");
  }
  return {static_cast<const std::int32_t*>(zero_points->data),
          zero_points->numel() == 1 ? 0 : vector_stride(zero_points, rows)};
}

std::int64_t vector_stride(const Argument& vector, std::int64_t size) {
  if (vector->numel() == size) {
    for (int axis = 0; axis < vector->rank; ++axis) {
      if (vector->shape[axis] == size) return vector->strides[axis];
    }
    if (size == 1) return 0;
  }
  vector.fail_shape(shape_text(std::array{size}));
}

Matmul as_matmul(Call& call, const Argument& a, const SizedMatrix& weight,
                 const std::optional<TensorView>& bias_view, const Argument& out) {
  const SizedMatrix a_sized = as_matrix(a);
  if (a_sized.columns != weight.columns) {
    a.fail_shape("a last size of " + std::to_string(weight.columns) +
                 " to meet `weight` of shape " +
                 shape_text(std::array{weight.rows, weight.columns}));
  }
  const SizedMatrix out_sized = as_matrix(out.dtype(kFloats));
  if (out_sized.rows != a_sized.rows || out_sized.columns != weight.rows) {
    out.fail_shape(std::to_string(a_sized.rows) + " rows of " + std::to_string(weight.rows));
  }
  out.writable().apart_from(a);

  Matmul problem;
  problem.m = a_sized.rows;
  problem.n = weight.rows;
  problem.k = a_sized.columns;
  problem.a = a_sized.matrix;
  problem.weight = weight.matrix;
  problem.out = out_sized.matrix;
  if (bias_view) {
    const Argument bias = call("bias", *bias_view).dtype(kFloats).rank(1);
    out.apart_from(bias);
    problem.bias = {bias->data, bias->dtype, 0, vector_stride(bias, problem.n)};
  }
  return problem;
}

void check_int8_limits(const Call& call, const Matmul& problem) {
  if (problem.a.dtype != DType::Int8) return;
  if (problem.k > kMaxInt8Depth) {
    call.fail("`weight` has rows of " + std::to_string(problem.k) +
              ", but int8 sums can wrap above " + std::to_string(kMaxInt8Depth));
  }
  if (problem.scales_vary_along_k()) {
    call.fail("`weight` has dtype int8, but needs float8_e4m3fn when scales vary along a row");
  }
}

void check_workspace(const Call& call, const Context& context, std::size_t needed_bytes) {
  const std::size_t available = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (available < needed_bytes) {
    call.fail("`workspace` has " + std::to_string(available) + " bytes, but needs " +
              std::to_string(needed_bytes));
  }
}

void* aligned_workspace(const Context& context, std::size_t alignment) {
  const auto misalignment = reinterpret_cast<std::uintptr_t>(context.workspace) % alignment;
  return static_cast<char*>(context.workspace) + (alignment - misalignment);
}

std::string kernel_name(const Matmul& problem, Device device) {
  if (problem.m == 0 || problem.n == 0) return "none";
  return device.kind == DeviceKind::Cpu ? cpu::kernel_name(problem)
                                        : cuda::kernel_name(problem, device.index);
}

}  // namespace narrowbit::ops
