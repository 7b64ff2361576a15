// Quantizes a weight to int8, runs a linear layer with it and compares the result with float.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <narrowbit/narrowbit.hpp>
#include <random>
#include <vector>

namespace {

using narrowbit::DType;
using narrowbit::TensorView;

constexpr std::int64_t kTokens = 32;
constexpr std::int64_t kInputs = 576;
constexpr std::int64_t kOutputs = 1536;
// Rounding two Gaussian operands to int8 costs about 1%.
constexpr double kErrorLimit = 0.02;

std::vector<float> gaussian(std::int64_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> distribution;
  std::vector<float> values(count);
  for (float& value : values) value = distribution(generator);
  return values;
}

std::vector<float> int8_linear(const std::vector<float>& input, const std::vector<float>& weight) {
  // Once for each layer: a code for each weight, and a scale for each output channel.
  std::vector<std::int8_t> codes(kOutputs * kInputs);
  std::vector<float> scales(kOutputs);
  const narrowbit::LinearLayer layer{
      .weight = {.codes = TensorView::contiguous(codes.data(), DType::Int8, {kOutputs, kInputs}),
                 .scales = TensorView::contiguous(scales.data(), DType::Float32, {kOutputs})},
      .activations = narrowbit::ActivationScheme::PerToken,
  };
  narrowbit::quantize_rows(
      {}, TensorView::contiguous(weight.data(), DType::Float32, {kOutputs, kInputs}),
      layer.weight.codes, layer.weight.scales);

  // For each call: the layer quantizes its input into the workspace, then multiplies.
  std::vector<float> out(kTokens * kOutputs);
  const auto input_view = TensorView::contiguous(input.data(), DType::Float32, {kTokens, kInputs});
  const auto out_view = TensorView::contiguous(out.data(), DType::Float32, {kTokens, kOutputs});
  std::vector<std::byte> workspace(narrowbit::linear_workspace_bytes(input_view, layer));
  narrowbit::linear({.workspace = workspace.data(), .workspace_bytes = workspace.size()},
                    input_view, layer, out_view);
  std::cout << "kernel: " << narrowbit::linear_kernel(input_view, layer, out_view) << '\n';
  return out;
}

double relative_error(const std::vector<float>& out, const std::vector<float>& input,
                      const std::vector<float>& weight) {
  double error = 0;
  double norm = 0;
  for (std::int64_t token = 0; token < kTokens; ++token) {
    for (std::int64_t channel = 0; channel < kOutputs; ++channel) {
      double exact = 0;
      for (std::int64_t i = 0; i < kInputs; ++i) {
        exact += input[token * kInputs + i] * weight[channel * kInputs + i];
      }
      error += std::pow(out[token * kOutputs + channel] - exact, 2);
      norm += exact * exact;
    }
  }
  return std::sqrt(error / norm);
}

}  // namespace

int main() try {
  const std::vector<float> input = gaussian(kTokens * kInputs, 1);
  const std::vector<float> weight = gaussian(kOutputs * kInputs, 2);
  const double error = relative_error(int8_linear(input, weight), input, weight);
  std::cout << "relative error: " << error << " (limit " << kErrorLimit << ")\n";
  return error <= kErrorLimit ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
