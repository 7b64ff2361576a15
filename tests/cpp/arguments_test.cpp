// Bad arguments that only a C++ caller can pass, and one of each common kind. Each must be refused
// by name before anything is written.
#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "narrowbit/narrowbit.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {
namespace {

Tensor ones(DType dtype, const Shape& shape) {
  return Tensor::input(dtype, shape, [](auto, auto) { return 1; });
}

class BadArgument : public testing::Test {
 protected:
  void expect_refused(const std::vector<std::string>& words, const std::function<void()>& call) {
    try {
      call();
      ADD_FAILURE() << "no error about " << words[0];
    } catch (const std::invalid_argument& error) {
      const std::string message = error.what();
      for (const std::string& word : words) {
        EXPECT_NE(message.find(word), std::string::npos) << message << "\nlacks " << word;
      }
    }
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
    linear(context, input_, {{weight_, one_}, Activations::Static}, out_);
  });
}

}  // namespace
}  // namespace narrowbit::test
