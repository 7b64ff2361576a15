// From checked arguments to the operands that kernels take, and on to a back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "narrowbit/context.hpp"
#include "ops/checks.hpp"
#include "problems/matrix.hpp"

namespace narrowbit::ops {

struct SizedMatrix {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Matrix matrix;
};

// Views [..., n] as [rows, n].
SizedMatrix as_matrix(const Argument& argument);

// Reads the granularity from the shape, as QuantizedMatrix documents.
ScaleGrid as_scale_grid(const Argument& scales, const SizedMatrix& codes);

// int32 with one element, or one for each row.
IntegerVector as_zero_points(const Argument& zero_points, const Argument& codes, std::int64_t rows);

// The stride of [size], [size, 1] or [1, size].
std::int64_t vector_stride(const Argument& vector, std::int64_t size);

// The product of `a` and a checked weight, without any scales.
Matmul as_matmul(Call& call, const Argument& a, const SizedMatrix& weight,
                 const std::optional<TensorView>& bias, const Argument& out);

void check_int8_limits(const Call& call, const Matmul& problem);

void check_workspace(const Call& call, const Context& context, std::size_t needed_bytes);
// Skips up to `alignment` bytes.
void* aligned_workspace(const Context& context, std::size_t alignment);

std::string kernel_name(const Matmul& problem, Device device);

template <class Problem>
void run(const Problem& problem, Device device, const Context& context) {
  if (device.kind == DeviceKind::Cpu) {
    cpu::run(problem);
  } else {
    cuda::run(problem, {device.index, context.stream});
  }
}

}  // namespace narrowbit::ops
