// What a user of the installed headers may write. It must go on compiling, so lines are only added.
#include <gtest/gtest.h>

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>

#include "narrowbit/narrowbit.hpp"

namespace narrowbit {
namespace {

// Designated initializers hold the order of the fields as well as their names.
const TensorView t{
    .data = nullptr,
    .dtype = DType::Float32,
    .device = {.kind = DeviceKind::Cpu, .index = 0},
    .rank = 0,
    .shape = {},
    .strides = {},
};
const Context context{.stream = nullptr, .workspace = nullptr, .workspace_bytes = 0};

void use_quantizers() {
  const RowOptions rows{.smoothing = t,
                        .expert_ids = t,
                        .expert_map = t,
                        .row_limit = t,
                        .row_limit_factor = 1,
                        .max_code = 127.0F,
                        .rounding = Rounding::Truncate};
  quantize_rows(context, t, t, t);
  quantize_rows(context, t, t, t, rows);
  quantize_rows_with_scales(context, t, t, t);
  quantize_rows_with_scales(context, t, t, t, rows);
  quantize_topk(context, t, t, t, t, t, SlotOrder::TokenMajor);
  quantize_topk(context, t, t, t, t, t, SlotOrder::SlotMajor, Rounding::NearestEven);
  quantize_rows_asymmetric(context, t, t, t, t);
  quantize_static(context, t, t, std::nullopt, t);
  quantize_groups(context, t, t, t);
  quantize_groups(context, t, t, t, {.min_amax = 1, .power_of_two = true});
  quantize_blocks(context, t, t, t);
  quantize_tensor(context, t, t, t);
  dequantize(context, {.codes = t, .scales = t, .zero_points = t, .row_sums = t}, t);
}

void use_products() {
  const QuantizedMatrix matrix{t, t};
  scaled_matmul(context, matrix, matrix, std::nullopt, t);
  scaled_matmul(context, matrix, matrix, t, Residual{.input = t, .gate = t}, t);
  for (const auto scheme : {ActivationScheme::Float, ActivationScheme::PerToken,
                            ActivationScheme::Static, ActivationScheme::PerGroup}) {
    const LinearLayer layer{.weight = matrix, .activations = scheme, .input_scale = t, .bias = t};
    linear(context, t, layer, t);
    std::ignore = std::size_t{linear_workspace_bytes(t, layer)};
    std::ignore = std::string{linear_kernel(t, layer, t)};
  }
  const RoutedTokens tokens{.values = t, .scales = t, .expert_ids = t};
  const ExpertWeights experts{.codes = t, .scales = t, .bias = t};
  grouped_matmul(context, tokens, experts, t);
  std::ignore = std::size_t{grouped_matmul_workspace_bytes(tokens, experts, t)};
  std::ignore = std::string{grouped_matmul_kernel(tokens, experts, t)};
}

void use_four_bits() {
  for (const auto format : {FourBitFormat::Nf4, FourBitFormat::Fp4, FourBitFormat::Int4,
                            FourBitFormat::Mxfp4, FourBitFormat::Nvfp4}) {
    const FourBitMatrix matrix{
        .format = format,
        .rows = 1,
        .columns = 64,
        .block_size = 64,
        .codes = t,
        .scales = t,
        .nested = NestedScales{.table = t, .scales = t, .offset = t, .block_size = 256},
        .zero_points = t,
        .global_scale = t,
    };
    quantize_4bit(context, t, matrix);
    std::ignore = std::size_t{quantize_4bit_workspace_bytes(matrix)};
    dequantize_4bit(context, matrix, t);
    write_4bit_table(context, format, t);
    linear_4bit(context, t, matrix, std::nullopt, t);
    std::ignore = std::string{linear_4bit_kernel(t, matrix, t)};
    std::ignore = bool{dequantizing_is_faster(t, matrix, t)};
  }
}

void use_attention() {
  for (const auto causal : {Causal::None, Causal::TopLeft, Causal::BottomRight}) {
    const AttentionOptions options{.scale = 1.0F,
                                   .causal = causal,
                                   .mask = t,
                                   .packed = PackedSequences{.query_starts = t, .key_starts = t},
                                   .smooth_keys = true,
                                   .log_sum_exp = t};
    attention(context, t, t, t, options, t);
    std::ignore = std::size_t{attention_workspace_bytes(t, t, t, options)};
    std::ignore = std::string{attention_kernel(t, t, t, options)};
  }
  quantize_token_groups(context, t, t, t);
  quantize_token_groups(context, t, t, t, {.group_size = 64, .mean = t, .factor = 1, .pad_to = 64});
  subtract_mean(context, t, t, t);
  quantize_channels(context, t, t, t);
  quantize_channels(context, t, t, t, {.max_code = 448, .means = t});
  std::ignore = subtract_mean_workspace_bytes(t) + quantize_channels_workspace_bytes(t);
}

void use_fused_passes() {
  const TokenResult out{.values = t, .scales = t};
  const Branch branch{.values = t, .gate = t, .sum = t};
  add_gated(context, t, branch);
  for (const auto kind : {Norm::Rms, Norm::Layer}) {
    const NormOptions options{.kind = kind,
                              .epsilon = 1,
                              .weight = t,
                              .bias = t,
                              .scale = t,
                              .shift = t,
                              .branch = branch};
    normalize(context, t, options, out);
  }
  for (const auto kind : {Activation::Silu, Activation::GeluTanh}) {
    activate(context, t, ActivationOptions{.kind = kind, .times = t, .prefix = t}, out);
    gated_matmul(context, {t, t}, {t, t}, t, kind, t, out);
  }
  const CachedHeads cache{.values = t, .scales = t};
  const HeadCopy heads{.input = t, .out = cache};
  for (const auto pairing : {Pairing::Halves, Pairing::Neighbours}) {
    const RotationOptions options{.cos = t,
                                  .sin = t,
                                  .pairing = pairing,
                                  .query_norm = t,
                                  .key_norm = t,
                                  .epsilon = 1,
                                  .start = t};
    rotate_heads(context, heads, heads, std::nullopt, options);
  }
  const DecodeOptions options{.scale = 1.0F, .mask = t, .window = 0};
  decode_attention(context, t, cache, cache, t, options, out);
  std::ignore = std::size_t{decode_attention_workspace_bytes(t)};
}

void use_statistics() {
  accumulate_column_amax(context, t, t);
  accumulate_squared_error(context, t, t, t);
  compare_logits(context, t, t, t, t, t);
  row_sums(context, t, t);
}

[[maybe_unused]] void use_runtime() {
  for (const auto isa : {CpuIsa::Portable, CpuIsa::Avx2, CpuIsa::Avx512}) {
    limit_cpu_isa(parse_cpu_isa(to_string(isa)));
  }
  force_sm80_path(best_cpu_isa() == active_cpu_isa());
  const CudaInfo cuda = cuda_info();
  const CudaDeviceInfo& gpu = cuda.devices.front();
  std::ignore = std::tuple{version(), cpu_threads(), gpu.name, gpu.compute_capability, gpu.path};
  std::ignore = std::tuple{cuda.built, cuda.toolkit_version, cuda.driver_version, cuda.problem};
}

TEST(PublicInterface, EachFamilyLinksAndRefusesAViewOfNothing) {
  for (const auto use : {use_quantizers, use_products, use_four_bits, use_attention,
                         use_fused_passes, use_statistics}) {
    EXPECT_THROW(use(), std::invalid_argument);
  }
}

TEST(PublicInterface, LimitsDoNotShrink) {
  EXPECT_EQ(kBlockSize, 128);
  EXPECT_GE(kMaxRank, 8);
  EXPECT_GE(kMaxInt8Depth, 131071);
  EXPECT_GE(kMaxHeadSize, 256);
  EXPECT_GE(kMaxTokenWidth, 32768);
}

TEST(PublicInterface, ViewsDescribeEveryDType) {
  int bytes = 0;
  for (const auto dtype :
       {DType::Float32, DType::Float16, DType::BFloat16, DType::Float64, DType::Int8, DType::UInt8,
        DType::Int32, DType::Int64, DType::Float8E4M3, DType::Float8E4M3Fnuz}) {
    const auto view = TensorView::contiguous(nullptr, dtype, {2, 3}, {DeviceKind::Cuda, 1});
    EXPECT_TRUE(view.is_contiguous()) << to_string(dtype);
    EXPECT_EQ(view.numel(), 6);
    EXPECT_EQ(to_string(view.device), "cuda:1");
    bytes += element_bytes(dtype);
  }
  EXPECT_EQ(bytes, 32);
}

}  // namespace
}  // namespace narrowbit
