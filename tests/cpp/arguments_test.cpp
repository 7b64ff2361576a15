// Bad arguments that only a C++ caller can pass, and one of each common kind. Each must be refused
// by name before anything is written.
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "narrowbit/narrowbit.hpp"
#include "support/four_bit.hpp"
#include "support/refusal.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {
namespace {

Tensor ones(DType dtype, const Shape& shape) {
  return Tensor::input(dtype, shape, [](auto, auto) { return 1; });
}

class BadArgument : public testing::Test {
 protected:
  void expect_refused(const std::vector<std::string>& words, const std::function<void()>& call) {
    expect_refusal(words, call);
    EXPECT_TRUE(codes_.is_untouched() && scales_.is_untouched() && out_.is_untouched());
  }

  void expect_input_refused(const std::string& word,
                            const std::function<void(TensorView&)>& spoil) {
    TensorView input = input_;
    spoil(input);
    expect_refused({"input", word}, [&] { quantize_rows({}, input, codes_, scales_); });
  }

  Tensor input_ = ones(DType::Float32, {4, 200});
  Tensor weight_ = ones(DType::Int8, {3, 200});
  Tensor one_ = ones(DType::Float32, {1});
  Tensor codes_ = Tensor::output(DType::Int8, {4, 200});
  Tensor scales_ = Tensor::output(DType::Float32, {4});
  Tensor out_ = Tensor::output(DType::Float32, {4, 3});
};

TEST_F(BadArgument, MalformedViews) {
  expect_input_refused("null", [](TensorView& view) { view.data = nullptr; });
  expect_input_refused("misaligned",
                       [](TensorView& view) { view.data = static_cast<char*>(view.data) + 1; });
  expect_input_refused("negative", [](TensorView& view) { view.strides[0] = -200; });
  expect_input_refused("rank", [](TensorView& view) { view.rank = kMaxRank + 1; });
  expect_input_refused("int32", [](TensorView& view) { view.dtype = DType::Int32; });
  expect_input_refused("cuda", [](TensorView& view) { view.device.kind = DeviceKind::Cuda; });
}

TEST_F(BadArgument, QuantizerShapes) {
  expect_refused({"codes", "[4, 200]", "[4, 100]"}, [&] {
    quantize_rows({}, ones(DType::Float32, {4, 100}), codes_, scales_);
  });
  expect_refused({"smoothing", "[7]"}, [&] {
    quantize_rows({}, input_, codes_, scales_, {.smoothing = ones(DType::Float32, {7})});
  });
  expect_refused({"scales", "[1, 2]"}, [&] { quantize_blocks({}, input_, codes_, scales_); });
  expect_refused({"min_amax"},
                 [&] { quantize_groups({}, input_, codes_, scales_, {.min_amax = -1}); });
}

TEST_F(BadArgument, OverlappingOutputs) {
  TensorView codes = codes_;
  codes.strides[0] = 199;
  expect_refused({"codes", "overlap"}, [&] { quantize_rows({}, input_, codes, scales_); });
  codes = codes_;
  codes.data = input_.view().data;
  expect_refused({"codes", "input"}, [&] { quantize_rows({}, input_, codes, scales_); });
}

TensorView lying_on(const Tensor& output, const Shape& shape, DType dtype = DType::Float32) {
  TensorView view = Tensor::output(dtype, shape);
  view.data = output.view().data;
  return view;
}

TEST_F(BadArgument, ProductOnItsScales) {
  const Tensor a = ones(DType::Int8, {4, 200});
  const TensorView scale = lying_on(out_, {1});
  const auto expect_overlap = [&](const std::string& name, const std::function<void()>& call) {
    expect_refused({"`out` has memory in common with `" + name + "`"}, call);
  };
  expect_overlap("a_scales", [&] { scaled_matmul({}, {a, scale}, {weight_, one_}, {}, out_); });
  expect_overlap("weight_scales", [&] {
    scaled_matmul({}, {a, one_}, {weight_, scale}, {}, out_);
  });
  expect_overlap("zero_points", [&] {
    scaled_matmul({}, {a, one_, lying_on(out_, {4}, DType::Int32)},
                  {weight_, one_, {}, ones(DType::Int32, {3})}, {}, out_);
  });
  expect_overlap("weight_row_sums", [&] {
    scaled_matmul({}, {a, one_, ones(DType::Int32, {4})},
                  {weight_, one_, {}, lying_on(out_, {3}, DType::Int32)}, {}, out_);
  });
  expect_overlap("input_scale", [&] {
    linear({}, input_, {{weight_, one_}, ActivationScheme::Static, scale}, out_);
  });
}

TEST_F(BadArgument, FusedPassesOnTheirOperands) {
  const Tensor input = ones(DType::Float32, {2, 16});
  const Tensor out = Tensor::output(DType::Float32, {2, 16});
  const Tensor other = Tensor::output(DType::Float32, {2, 16});
  const TensorView row = lying_on(out, {16});
  const auto expect_overlap = [&](const std::string& name, const std::function<void()>& call) {
    expect_refusal({"memory in common with `" + name + "`"}, call);
    EXPECT_TRUE(out.is_untouched() && other.is_untouched());
  };
  expect_overlap("gate", [&] { add_gated({}, input, {input, row, out}); });
  expect_overlap("gate", [&] {
    scaled_matmul({}, {ones(DType::Int8, {2, 8}), one_}, {ones(DType::Int8, {16, 8}), one_}, {},
                  {input, row}, out);
  });
  expect_overlap("weight", [&] { normalize({}, input, {.weight = row}, {out}); });
  expect_overlap("shift", [&] {
    normalize({}, input, {.shift = row, .branch = Branch{input, {}, out}}, {other});
  });
  expect_overlap("sum", [&] { normalize({}, input, {.branch = Branch{input, {}, out}}, {out}); });
  expect_overlap("times", [&] {
    activate({}, input, {.times = out}, {Tensor::output(DType::Int8, {2, 16}), lying_on(out, {2})});
  });
  expect_overlap("values", [&] {
    decode_attention({}, ones(DType::Float32, {2, 1, 16}), {ones(DType::Float32, {2, 1, 1, 16})},
                     {lying_on(out, {2, 1, 1, 16})}, Tensor::output(DType::Int64, {1}), {}, {out});
  });
}

TEST_F(BadArgument, MatmulOperands) {
  expect_refused({"weight", "200"}, [&] {
    scaled_matmul({}, {ones(DType::Int8, {4, 100}), one_}, {weight_, one_}, {}, out_);
  });
  expect_refused({"`a`", "int8"}, [&] {
    scaled_matmul({}, {ones(DType::Float8E4M3, {4, 200}), one_}, {weight_, one_}, {}, out_);
  });
  expect_refused({"row_sums"}, [&] {
    scaled_matmul({}, {ones(DType::Int8, {4, 200}), one_, ones(DType::Int32, {1})}, {weight_, one_},
                  {}, out_);
  });
  expect_refused({std::to_string(kMaxInt8Depth)}, [&] {
    scaled_matmul({}, {ones(DType::Int8, {4, kMaxInt8Depth + 1}), one_},
                  {ones(DType::Int8, {3, kMaxInt8Depth + 1}), one_}, {}, out_);
  });
}

TEST_F(BadArgument, LinearWorkspaceAndInputScale) {
  const LinearLayer layer{{weight_, one_}};
  std::vector<std::byte> workspace(linear_workspace_bytes(input_, layer) - 1);
  const Context context{.workspace = workspace.data(), .workspace_bytes = workspace.size()};
  expect_refused({"workspace", std::to_string(workspace.size() + 1)},
                 [&] { linear(context, input_, layer, out_); });
  expect_refused({"input_scale"}, [&] {
    linear(context, input_, {{weight_, one_}, ActivationScheme::Static}, out_);
  });
}

class BadFourBitArgument : public BadArgument {
 protected:
  // Every operation must refuse the matrix.
  void expect_matrix_refused(const FourBitTensors& tensors, const std::string& word,
                             const std::function<void(FourBitMatrix&)>& spoil) {
    FourBitMatrix matrix = tensors.matrix();
    spoil(matrix);
    expect_refused({word}, [&] { quantize_4bit(context_, floats_, matrix); });
    expect_refused({word}, [&] { dequantize_4bit({}, matrix, floats_); });
    expect_refused({word}, [&] { linear_4bit({}, rows_, matrix, {}, out_); });
    expect_nothing_written();
  }

  void expect_nothing_written() const {
    EXPECT_TRUE(floats_.is_untouched() && nested_.is_untouched() && int4_.is_untouched());
  }

  FourBitTensors nested_ = FourBitTensors::empty({FourBitFormat::Nf4, 3, 128, 64, DType::UInt8});
  FourBitTensors int4_ = FourBitTensors::empty({FourBitFormat::Int4, 3, 128, 64, DType::Float16});
  Tensor floats_ = Tensor::output(DType::Float32, {3, 128});
  Tensor rows_ = ones(DType::Float32, {4, 128});
  std::vector<std::byte> workspace_{quantize_4bit_workspace_bytes(nested_.matrix())};
  Context context_{.workspace = workspace_.data(), .workspace_bytes = workspace_.size()};
};

TEST_F(BadFourBitArgument, Sizes) {
  for (const std::int64_t size : {-64, 0, 16, 96, 8192}) {
    expect_matrix_refused(nested_, "`block_size`", [=](auto& m) { m.block_size = size; });
  }
  expect_matrix_refused(nested_, "`format`", [](auto& m) { m.format = FourBitFormat{5}; });
  expect_matrix_refused(nested_, "`shape`", [](auto& m) { m.rows = -3, m.columns = -128; });
  // The product wraps round to the right count.
  expect_matrix_refused(nested_, "`shape`", [](auto& m) { m.rows += std::int64_t{1} << 57; });
  expect_matrix_refused(nested_, "`codes`", [](auto& m) { ++m.rows; });
  expect_matrix_refused(nested_, "`scales`", [](auto& m) { m.block_size = 32; });
  expect_matrix_refused(int4_, "`shape`", [](auto& m) { m.block_size = 256; });
  expect_matrix_refused(int4_, "`scales`", [](auto& m) { m.block_size = 32; });
  expect_matrix_refused(int4_, "`codes`", [](auto& m) { m.rows = 6, m.columns = 64; });
}

TEST_F(BadFourBitArgument, Tensors) {
  expect_matrix_refused(nested_, "`codes`", [](auto& m) { m.codes.dtype = DType::Int8; });
  expect_matrix_refused(nested_, "`scales`", [](auto& m) { m.nested.reset(); });
  expect_matrix_refused(nested_, "contiguous", [](auto& m) { m.scales.strides[0] = 0; });
  expect_matrix_refused(nested_, "`nested_table`", [](auto& m) { m.nested->table.shape[0] = 255; });
  expect_matrix_refused(nested_, "`nested_scales`", [](auto& m) { m.nested->block_size = 2; });
  expect_matrix_refused(nested_, "`nested_block_size`", [](auto& m) { m.nested->block_size = 0; });
  expect_matrix_refused(nested_, "`nested_offset`",
                        [](auto& m) { m.nested->offset.device.kind = DeviceKind::Cuda; });
  expect_matrix_refused(nested_, "`zero_points`", [](auto& m) { m.zero_points = m.scales; });
  expect_matrix_refused(int4_, "`zero_points`", [](auto& m) { m.zero_points = m.codes; });
  expect_matrix_refused(int4_, "`nested`", [&](auto& m) { m.nested = nested_.matrix().nested; });
}

TEST_F(BadFourBitArgument, InputsOutputsAndWorkspace) {
  const FourBitMatrix matrix = nested_.matrix();
  const Tensor turned = Tensor::output(DType::Float32, {3, 128}, Layout::Transposed);
  expect_refused({"`input`", "384"}, [&] { quantize_4bit(context_, rows_, matrix); });
  expect_refused({"`input`", "contiguous"}, [&] { quantize_4bit(context_, turned, matrix); });
  expect_refused({"`out`", "384"}, [&] { dequantize_4bit({}, matrix, out_); });
  expect_refused({"`out`", "contiguous"}, [&] { dequantize_4bit({}, matrix, turned); });
  expect_refused({"`input`", "128"}, [&] { linear_4bit({}, input_, matrix, {}, out_); });
  expect_refused({"`bias`", "[3]"}, [&] { linear_4bit({}, rows_, matrix, one_, out_); });
  expect_refused({"`out`", "[16]"}, [&] { write_4bit_table({}, FourBitFormat::Nf4, scales_); });
  FourBitMatrix other_runs = matrix;
  other_runs.nested = {nested_.nested_table, nested_.nested_scales, nested_.nested_offset, 128};
  expect_refused({"`nested_block_size`"}, [&] { quantize_4bit(context_, floats_, other_runs); });
  --context_.workspace_bytes;
  expect_refused({"`workspace`"}, [&] { quantize_4bit(context_, floats_, matrix); });
  expect_nothing_written();
}

TEST_F(BadFourBitArgument, Overlaps) {
  FourBitMatrix matrix = nested_.matrix();
  matrix.scales.data = matrix.codes.data;
  expect_refused({"`scales`", "`codes`"}, [&] { quantize_4bit(context_, floats_, matrix); });
  matrix.scales.data = floats_.view().data;
  expect_refused({"`input`", "`scales`"}, [&] { quantize_4bit(context_, floats_, matrix); });
  expect_refused({"`out`", "`scales`"}, [&] { dequantize_4bit({}, matrix, floats_); });
  matrix.scales.data = out_.view().data;
  expect_refused({"`out`", "`scales`"}, [&] { linear_4bit({}, rows_, matrix, {}, out_); });
  expect_nothing_written();
}

}  // namespace
}  // namespace narrowbit::test
