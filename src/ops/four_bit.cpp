#include "narrowbit/four_bit.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <iterator>
#include <optional>
#include <string>

#include "ops/checks.hpp"
#include "ops/operands.hpp"

namespace narrowbit {
namespace {

using ops::Argument;
using ops::Call;

constexpr std::int64_t kCodesPerInt32 = 8;

bool is_power_of_two(std::int64_t size) {
  return size > 0 && std::has_single_bit(static_cast<std::uint64_t>(size));
}

int shift_of(std::int64_t power_of_two) {
  return std::countr_zero(static_cast<std::uint64_t>(power_of_two));
}

void check_format(const Call& call, FourBitFormat format) {
  if (format > FourBitFormat::Nvfp4) {
    call.fail("`format` is unknown: " + std::to_string(static_cast<int>(format)));
  }
}

bool is_e2m1(FourBitFormat format) {
  return format == FourBitFormat::Mxfp4 || format == FourBitFormat::Nvfp4;
}

void check_block_size(const Call& call, FourBitFormat format, std::int64_t size) {
  const auto fail = [&](const std::string& needed) {
    call.fail("`block_size` is " + std::to_string(size) + ", but needs to be " + needed);
  };
  if (is_e2m1(format)) {
    const std::int64_t needed = format == FourBitFormat::Mxfp4 ? kMxfp4Block : kNvfp4Block;
    if (size != needed) fail(std::to_string(needed) + " for " + format_name(format));
  } else if (!is_power_of_two(size) || size < kSmallestBlock || size > kLargestBlock) {
    fail("a power of two from 32 to 4096");
  }
}

// A FourBitMatrix whose tensors all fit its sizes.
class CheckedMatrix {
 public:
  CheckedMatrix(Call& call, const FourBitMatrix& matrix) : matrix_(matrix) {
    check_sizes(call);
    check_optional_tensors(call);
    if (matrix.format == FourBitFormat::Int4) {
      check_int4(call);
    } else if (is_e2m1(matrix.format)) {
      check_e2m1(call);
    } else {
      check_table_format(call);
    }
  }

  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t blocks() const { return ceil_div(count_, matrix_.block_size); }
  [[nodiscard]] const FourBitValues& values() const { return values_; }

  void keep_apart(const Argument& other) const {
    for (int i = 0; i < tensor_count_; ++i) other.apart_from(tensor(i));
  }

  void check_writable() const {
    for (int i = 1; i < tensor_count_; ++i) {
      for (int earlier = 0; earlier < i; ++earlier) tensor(i).apart_from(tensor(earlier));
    }
  }

 private:
  [[nodiscard]] const Argument& tensor(int index) const { return tensors_[index].value(); }

  Argument add(Call& call, const char* name, const TensorView& view) {
    return tensors_[tensor_count_++].emplace(call(name, view).contiguous());
  }

  [[noreturn]] void fail_shape(const Call& call, const std::string& needed) const {
    call.fail("`shape` is " + ops::shape_text(std::array{matrix_.rows, matrix_.columns}) +
              ", but needs " + needed);
  }

  void check_sizes(const Call& call) {
    check_format(call, matrix_.format);
    const std::int64_t size = matrix_.block_size;
    check_block_size(call, matrix_.format, size);
    if (matrix_.rows < 0 || matrix_.columns < 0 ||
        __builtin_mul_overflow(matrix_.rows, matrix_.columns, &count_)) {
      fail_shape(call, "sizes that are not negative, and whose product fits 64 bits");
    }
    values_.codes = static_cast<const std::uint8_t*>(matrix_.codes.data);
    values_.scales = matrix_.scales.data;
    values_.blocks_per_row = matrix_.columns / size;
    values_.block_shift = shift_of(size);
    values_.scale_dtype = matrix_.scales.dtype;
    values_.format = matrix_.format;
    values_.table = code_values(matrix_.format);
  }

  void check_optional_tensors(const Call& call) const {
    const FourBitFormat format = matrix_.format;
    const auto fail = [&](const std::string& need) {
      call.fail(need + ", but `format` is " + format_name(format));
    };
    if (matrix_.nested && format != FourBitFormat::Nf4 && format != FourBitFormat::Fp4) {
      fail("`nested` scales need nf4 or fp4");
    }
    if (matrix_.zero_points && format != FourBitFormat::Int4) fail("`zero_points` need int4");
    if (matrix_.global_scale.has_value() != (format == FourBitFormat::Nvfp4)) {
      fail(matrix_.global_scale ? "`global_scale` needs nvfp4" : "`global_scale` is missing");
    }
  }

  void check_blocks_divide_rows(const Call& call) const {
    if (matrix_.columns % matrix_.block_size != 0) {
      fail_shape(call, "rows that are a multiple of `block_size`, " +
                           std::to_string(matrix_.block_size) + ", for " +
                           format_name(matrix_.format));
    }
  }

  void check_e2m1(Call& call) {
    check_blocks_divide_rows(call);
    add(call, "codes", matrix_.codes)
        .dtype(DType::UInt8)
        .shape({matrix_.rows, matrix_.columns / 2});
    add(call, "scales", matrix_.scales)
        .dtype(matrix_.format == FourBitFormat::Mxfp4 ? DType::UInt8 : DType::Float8E4M3)
        .shape({matrix_.rows, values_.blocks_per_row});
    if (!matrix_.global_scale) return;
    add(call, "global_scale", *matrix_.global_scale).dtype(DType::Float32).elements(1);
    values_.global_scale = static_cast<const float*>(matrix_.global_scale->data);
  }

  void check_int4(Call& call) {
    check_blocks_divide_rows(call);
    const std::int64_t rows = matrix_.rows;
    add(call, "codes", matrix_.codes)
        .dtype(DType::Int32)
        .shape({rows, matrix_.columns / kCodesPerInt32});
    add(call, "scales", matrix_.scales).dtype(ops::kFloats).shape({rows, values_.blocks_per_row});
    if (!matrix_.zero_points) return;
    add(call, "zero_points", *matrix_.zero_points)
        .dtype(DType::Int32)
        .shape({ceil_div(rows, kCodesPerInt32), values_.blocks_per_row});
    values_.zero_points = static_cast<const std::uint32_t*>(matrix_.zero_points->data);
  }

  void check_table_format(Call& call) {
    add(call, "codes", matrix_.codes).dtype(DType::UInt8).elements(ceil_div(count_, 2));
    add(call, "scales", matrix_.scales)
        .dtype(matrix_.nested ? DType::UInt8 : DType::Float32)
        .elements(blocks());
    if (!matrix_.nested) return;
    const NestedScales& nested = *matrix_.nested;
    if (!is_power_of_two(nested.block_size)) {
      call.fail("`nested_block_size` is " + std::to_string(nested.block_size) +
                ", but needs to be a power of two");
    }
    const auto floats = [&](const char* name, const TensorView& view, std::int64_t count) {
      add(call, name, view).dtype(DType::Float32).elements(count);
      return static_cast<const float*>(view.data);
    };
    values_.nested_table = floats("nested_table", nested.table, kNestedCodes);
    values_.nested_scales =
        floats("nested_scales", nested.scales, ceil_div(blocks(), nested.block_size));
    values_.nested_offset = floats("nested_offset", nested.offset, 1);
    values_.nested_shift = shift_of(nested.block_size);
  }

  const FourBitMatrix& matrix_;
  std::int64_t count_ = 0;
  FourBitValues values_;
  std::array<std::optional<Argument>, 5> tensors_;
  int tensor_count_ = 0;
};

// Double quantization keeps its partial sums here, and after them the exact scales.
constexpr std::size_t kWorkspaceAlignment = 128;

std::size_t nesting_bytes(std::int64_t blocks) {
  if (blocks == 0) return 0;
  return kWorkspaceAlignment + ScaleNesting::kPartialSums * sizeof(double) + blocks * sizeof(float);
}

void quantize_nested(FourBitQuantization problem, std::int64_t blocks, const NestedScales& nested,
                     Device device, const Context& context) {
  static constexpr NestedTable kTable = nested_table();
  auto* table = static_cast<float*>(nested.table.data);
  auto* offset = static_cast<float*>(nested.offset.data);
  ops::run(TableFill{kNestedCodes, table, kTable}, device, context);
  if (blocks == 0) {
    ops::run(TableFill{1, offset, {}}, device, context);
    return;
  }
  auto* partial_sums = static_cast<double*>(ops::aligned_workspace(context, kWorkspaceAlignment));
  auto* scale_codes = static_cast<std::uint8_t*>(problem.scales);
  problem.scales = partial_sums + ScaleNesting::kPartialSums;
  problem.scale_dtype = DType::Float32;
  ops::run(problem, device, context);
  ops::run(ScaleNesting{blocks, static_cast<const float*>(problem.scales), table, partial_sums,
                        scale_codes, static_cast<float*>(nested.scales.data), offset},
           device, context);
}

Matmul describe_linear(Call& call, const TensorView& input_view, const FourBitMatrix& weight,
                       const std::optional<TensorView>& bias, const TensorView& out_view) {
  const Argument input = call("input", input_view).dtype(ops::kFloats);
  const CheckedMatrix checked(call, weight);
  const Argument out = call("out", out_view);
  const Matrix bytes{weight.codes.data, DType::UInt8, weight.columns / 2};
  Matmul problem = ops::as_matmul(call, input, {weight.rows, weight.columns, bytes}, bias, out);
  checked.keep_apart(out);
  problem.four_bit = checked.values();
  return problem;
}

}  // namespace

void quantize_4bit(const Context& context, const TensorView& input_view, const FourBitMatrix& out) {
  Call call("quantize_4bit");
  const Argument input = call("input", input_view).dtype(ops::kFloats).contiguous();
  const CheckedMatrix checked(call, out);
  if (is_e2m1(out.format)) {
    call.fail(std::string("`format` is ") + format_name(out.format) +
              ", but needs to be nf4, fp4 or int4");
  }
  checked.keep_apart(input.elements(checked.count()));
  checked.check_writable();
  if (out.zero_points) call.fail("`zero_points` was given, but int4 is quantized symmetrically");
  const FourBitQuantization problem{
      .count = checked.count(),
      .input = input->data,
      .input_dtype = input->dtype,
      .codes = static_cast<std::uint8_t*>(out.codes.data),
      .scales = out.scales.data,
      .scale_dtype = out.scales.dtype,
      .block_shift = checked.values().block_shift,
      .format = out.format,
      .thresholds = code_thresholds(out.format),
  };
  if (out.nested) {
    if (out.nested->block_size != kNestedBlockSize) {
      call.fail("`nested_block_size` is " + std::to_string(out.nested->block_size) +
                ", but needs to be 256");
    }
    ops::check_workspace(call, context, nesting_bytes(checked.blocks()));
    quantize_nested(problem, checked.blocks(), *out.nested, call.device(), context);
  } else if (problem.count > 0) {
    ops::run(problem, call.device(), context);
  }
}

std::size_t quantize_4bit_workspace_bytes(const FourBitMatrix& out) {
  Call call("quantize_4bit");
  const CheckedMatrix checked(call, out);
  return out.nested ? nesting_bytes(checked.blocks()) : 0;
}

void dequantize_4bit(const Context& context, const FourBitMatrix& matrix,
                     const TensorView& out_view) {
  Call call("dequantize_4bit");
  const CheckedMatrix checked(call, matrix);
  const Argument out = call("out", out_view).dtype(ops::kFloats).contiguous();
  checked.keep_apart(out.elements(checked.count()));
  if (checked.count() == 0) return;
  ops::run(FourBitDequantization{checked.count(), checked.values(), out->data, out->dtype},
           call.device(), context);
}

void write_4bit_table(const Context& context, FourBitFormat format, const TensorView& out) {
  Call call("write_4bit_table");
  check_format(call, format);
  const FourBitTable table = code_values(format);
  TableFill problem{static_cast<int>(std::size(table.at)), static_cast<float*>(out.data)};
  call("out", out).dtype(DType::Float32).shape({problem.count}).contiguous();
  // Adding 0 turns -0 into 0.
  std::ranges::transform(table.at, problem.values.at, [](float value) { return value + 0.0F; });
  ops::run(problem, call.device(), context);
}

void linear_4bit(const Context& context, const TensorView& input, const FourBitMatrix& weight,
                 const std::optional<TensorView>& bias, const TensorView& out) {
  Call call("linear_4bit");
  const Matmul problem = describe_linear(call, input, weight, bias, out);
  if (problem.m > 0 && problem.n > 0) ops::run(problem, call.device(), context);
}

std::string linear_4bit_kernel(const TensorView& input, const FourBitMatrix& weight,
                               const TensorView& out) {
  Call call("linear_4bit");
  const Matmul problem = describe_linear(call, input, weight, std::nullopt, out);
  return ops::kernel_name(problem, call.device());
}

bool dequantizing_is_faster(const TensorView& input, const FourBitMatrix& weight,
                            const TensorView& out) {
  Call call("linear_4bit");
  const Matmul problem = describe_linear(call, input, weight, std::nullopt, out);
  const Device device = call.device();
  const bool runs_on_gpu = device.kind == DeviceKind::Cuda && problem.m > 0 && problem.n > 0;
  return runs_on_gpu && cuda::dequantizing_is_faster(problem, device.index);
}

}  // namespace narrowbit
