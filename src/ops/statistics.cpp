#include "narrowbit/statistics.hpp"

#include <string>

#include "ops/checks.hpp"
#include "ops/operands.hpp"

namespace narrowbit {

using ops::Argument;
using ops::Call;

void accumulate_column_amax(const Context& context, const TensorView& input_view,
                            const TensorView& amax) {
  Call call("column_amax");
  const Argument input = call("input", input_view).dtype(ops::kFloats).rank(2);
  const auto [rows, columns, values] = ops::as_matrix(input);
  call("amax", amax).dtype(DType::Float32).shape({columns}).contiguous().apart_from(input);
  if (input->numel() == 0) return;
  ops::run(ColumnAmax{rows, columns, values, static_cast<float*>(amax.data)}, call.device(),
           context);
}

void accumulate_squared_error(const Context& context, const TensorView& candidate_view,
                              const TensorView& reference_view, const TensorView& sums) {
  Call call("squared_error");
  const Argument candidate = call("candidate", candidate_view).dtype(ops::kFloats).rank(2);
  const Argument reference =
      call("reference", reference_view).dtype(ops::kFloats).shaped_like(candidate);
  const Argument totals = call("sums", sums).dtype(DType::Float64).shape({2}).contiguous();
  totals.apart_from(candidate).apart_from(reference);
  if (candidate->numel() == 0) return;
  const auto [rows, columns, values] = ops::as_matrix(candidate);
  ops::run(SquaredError{rows, columns, values, ops::as_matrix(reference).matrix,
                        static_cast<double*>(sums.data)},
           call.device(), context);
}

void compare_logits(const Context& context, const TensorView& reference_view,
                    const TensorView& candidate_view, const TensorView& targets_view,
                    const TensorView& figures_view, const TensorView& choices_view) {
  Call call("compare_logits");
  const Argument reference = call("reference", reference_view).dtype(ops::kFloats).rank(2);
  const Argument candidate =
      call("candidate", candidate_view).dtype(ops::kFloats).shaped_like(reference);
  const auto [rows, columns, values] = ops::as_matrix(reference);
  if (columns == 0) reference.fail_shape("at least one column");
  const Argument targets =
      call("targets", targets_view).dtype(DType::Int64).shape({rows}).contiguous();
  const Argument figures =
      call("figures", figures_view).dtype(DType::Float64).shape({rows, 3}).contiguous();
  const Argument choices =
      call("choices", choices_view).dtype(DType::Int64).shape({rows, 2}).contiguous();
  figures.apart_from(reference).apart_from(candidate).apart_from(targets);
  choices.apart_from(reference).apart_from(candidate).apart_from(targets).apart_from(figures);
  if (rows == 0) return;
  ops::run(LogitComparison{rows, columns, values, ops::as_matrix(candidate).matrix,
                           static_cast<const std::int64_t*>(targets->data),
                           static_cast<double*>(figures->data),
                           static_cast<std::int64_t*>(choices->data)},
           call.device(), context);
}

void row_sums(const Context& context, const TensorView& codes_view, const TensorView& sums) {
  constexpr std::int64_t kMaxColumns = std::int64_t{1} << 24;  // times -128 still fits int32
  Call call("row_sums");
  const Argument codes = call("codes", codes_view).dtype(DType::Int8).rank(2);
  const auto [rows, columns, values] = ops::as_matrix(codes);
  if (columns > kMaxColumns)
    codes.fail_shape("at most " + std::to_string(kMaxColumns) + " columns");
  call("sums", sums).dtype(DType::Int32).shape({rows}).contiguous().apart_from(codes);
  if (rows == 0) return;
  ops::run(RowSums{rows, columns, values, static_cast<std::int32_t*>(sums.data)}, call.device(),
           context);
}

}  // namespace narrowbit
