// Row quantizations of a checked, non-empty matrix, shared by the quantizers and `linear`.
#pragma once

#include "narrowbit/context.hpp"
#include "narrowbit/quantize.hpp"
#include "ops/operands.hpp"
#include "problems/row_quantization.hpp"

namespace narrowbit::ops {

inline ScaleFormula formula_for(DType code_dtype) {
  return {dispatch_code(code_dtype, [](auto format) { return decltype(format)::kMax; })};
}

// One symmetric scale for each row. `scales` is a column, and may be null.
inline RowQuantization per_row_problem(const SizedMatrix& input, const Matrix& codes,
                                       const Matrix& scales) {
  RowQuantization problem;
  problem.outer_count = input.rows;
  problem.columns = input.columns;
  problem.input_dtype = input.matrix.dtype;
  problem.code_dtype = codes.dtype;
  problem.input = {input.matrix.data, input.matrix.row_stride, 0, input.matrix.column_stride};
  problem.codes = {static_cast<std::uint8_t*>(codes.data), codes.row_stride, 0,
                   codes.column_stride};
  problem.scales = {static_cast<float*>(scales.data), scales.row_stride};
  problem.formula = formula_for(codes.dtype);
  return problem;
}

// Static int8 without a zero point divides and the other modes multiply, as in vLLM.
inline void use_static_scale(RowQuantization& problem, const void* scale, const void* zero_point) {
  const bool divides = problem.code_dtype == DType::Int8 && zero_point == nullptr;
  problem.source = divides ? ScaleSource::GivenDivisor : ScaleSource::GivenReciprocal;
  problem.given_scales = {static_cast<const float*>(scale)};
  problem.given_zero_point = static_cast<const std::int32_t*>(zero_point);
}

// Each group is a short row. A ragged last group is a second problem.
inline void run_groups(const SizedMatrix& input, const Matrix& codes, const Matrix& scales,
                       const GroupOptions& options, Device device, const Context& context) {
  RowQuantization problem = per_row_problem(input, codes, scales);
  problem.formula.min_amax = options.min_amax;
  problem.formula.power_of_two = options.power_of_two;
  const std::int64_t whole_groups = input.columns / kBlockSize;
  const std::int64_t whole_columns = whole_groups * kBlockSize;
  if (whole_groups > 0) {
    RowQuantization whole = problem;
    whole.inner_count = whole_groups;
    whole.columns = kBlockSize;
    whole.input.inner_stride = input.matrix.offset(0, kBlockSize);
    whole.codes.inner_stride = codes.offset(0, kBlockSize);
    whole.scales.inner_stride = scales.column_stride;
    run(whole, device, context);
  }
  if (whole_columns < input.columns) {
    problem.columns = input.columns - whole_columns;
    problem.input.data = static_cast<const char*>(input.matrix.data) +
                         input.matrix.offset(0, whole_columns) * element_bytes(input.matrix.dtype);
    problem.codes.data += codes.offset(0, whole_columns);
    problem.scales.data += scales.offset(0, whole_groups);
    run(problem, device, context);
  }
}

}  // namespace narrowbit::ops
