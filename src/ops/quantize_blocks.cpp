// The quantizers whose scales span several rows, and dequantization.
#include "narrowbit/quantize.hpp"
#include "ops/checks.hpp"
#include "ops/operands.hpp"
#include "ops/row_problems.hpp"

namespace narrowbit {
namespace {

using ops::Argument;
using ops::Call;

// Leaves the shape of `scales` to the caller.
void check_matrices(const Argument& input, const Argument& codes, const Argument& scales) {
  input.dtype(ops::kFloats).rank(2);
  codes.dtype(ops::kCodes).shaped_like(input).writable().apart_from(input);
  scales.dtype(DType::Float32).writable().apart_from(input).apart_from(codes);
}

}  // namespace

void quantize_blocks(const Context& context, const TensorView& input_view,
                     const TensorView& codes_view, const TensorView& scales_view) {
  Call call("quantize_blocks");
  const Argument input = call("input", input_view);
  const Argument codes = call("codes", codes_view);
  const Argument scales = call("scales", scales_view);
  check_matrices(input, codes, scales);
  const auto [rows, columns, values] = ops::as_matrix(input);
  scales.shape({ceil_div(rows, kBlockSize), ceil_div(columns, kBlockSize)});
  if (input->numel() == 0) return;
  ops::run(BlockQuantization{rows, columns, values, ops::as_matrix(codes).matrix,
                             ops::as_matrix(scales).matrix, ops::formula_for(codes->dtype)},
           call.device(), context);
}

void quantize_tensor(const Context& context, const TensorView& input_view,
                     const TensorView& codes_view, const TensorView& scale_view) {
  Call call("quantize_tensor");
  const Argument input = call("input", input_view);
  const Argument codes = call("codes", codes_view);
  check_matrices(input, codes, call("scale", scale_view).elements(1));
  const ops::SizedMatrix values = ops::as_matrix(input);
  auto* scale = static_cast<float*>(scale_view.data);
  ops::run(TensorScale{values.rows, values.columns, values.matrix, scale,
                       ops::formula_for(codes->dtype)},
           call.device(), context);
  if (input->numel() == 0) return;
  RowQuantization problem = ops::per_row_problem(values, ops::as_matrix(codes).matrix, {});
  problem.source = ScaleSource::GivenDivisor;
  problem.given_scales = {scale};
  ops::run(problem, call.device(), context);
}

void dequantize(const Context& context, const QuantizedMatrix& matrix, const TensorView& out_view) {
  Call call("dequantize");
  const Argument codes = call("codes", matrix.codes).dtype(ops::kCodes).rank(2);
  const Argument scales = call("scales", matrix.scales);
  const Argument out = call("out", out_view).dtype(ops::kFloats).shaped_like(codes);
  out.writable().apart_from(codes).apart_from(scales);
  const ops::SizedMatrix sized = ops::as_matrix(codes);
  Dequantization problem{sized.rows,   sized.columns,
                         sized.matrix, ops::as_scale_grid(scales, sized),
                         {},           ops::as_matrix(out).matrix};
  if (matrix.zero_points) {
    problem.zero_points =
        ops::as_zero_points(call("zero_points", *matrix.zero_points), codes, sized.rows);
  }
  if (codes->numel() > 0) ops::run(problem, call.device(), context);
}

}  // namespace narrowbit
