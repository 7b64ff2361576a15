// Every code of every format, and every rounding boundary, in scalar and in vector form.
#include <cmath>
#include <limits>
#include <vector>

#include "formats/codes.hpp"
#include "formats/floats.hpp"
#include "narrowbit/quantize.hpp"
#include "support/each_isa.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {
namespace {

std::uint32_t code_count(DType dtype) { return element_bytes(dtype) == 1 ? 0x100 : 0x10000; }

// Each value of the format, each tie between two of them, and the floats next to those.
std::vector<double> boundaries(DType dtype) {
  std::vector<double> values = {465, 65519, 65520, 1e10};
  for (const double extreme :
       {std::numeric_limits<double>::infinity(), std::nan(""), 1e-45, 3.4e38}) {
    values.insert(values.end(), {extreme, -extreme});
  }
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (std::uint32_t code = 0; code < code_count(dtype); ++code) {
    const double value = decode(code, dtype);
    const double next = decode((code + 1) % code_count(dtype), dtype);
    for (const double exact : {value, (value + next) / 2}) {
      const auto point = static_cast<float>(exact);
      values.insert(values.end(),
                    {point, std::nextafter(point, kInfinity), std::nextafter(point, -kInfinity)});
    }
  }
  return values;
}

Tensor every_code(DType dtype) {
  Tensor codes = Tensor::input(dtype, {1, code_count(dtype)}, [](auto, auto) { return 0; });
  for (std::uint32_t code = 0; code < code_count(dtype); ++code) codes.set_bits(0, code, code);
  return codes;
}

template <class Format>
void check_scalar_codec(DType dtype) {
  using Storage = typename Format::Storage;
  for (std::uint32_t code = 0; code < code_count(dtype); ++code) {
    ASSERT_TRUE(identical(Format::decode(static_cast<Storage>(code)), decode(code, dtype))) << code;
  }
  for (const double exact : boundaries(dtype)) {
    const auto value = static_cast<float>(exact);
    ASSERT_EQ(Format::encode(value), encode(value, dtype)) << value;
  }
}

TEST(ScalarCodec, Int8) { check_scalar_codec<Int8>(DType::Int8); }
TEST(ScalarCodec, Fp8) { check_scalar_codec<Fp8>(DType::Float8E4M3); }
TEST(ScalarCodec, Fp8Fnuz) { check_scalar_codec<Fp8Fnuz>(DType::Float8E4M3Fnuz); }
TEST(ScalarCodec, Float16) { check_scalar_codec<Float16>(DType::Float16); }
TEST(ScalarCodec, BFloat16) { check_scalar_codec<BFloat16>(DType::BFloat16); }

using VectorCodec = EachIsa;
INSTANTIATE_TEST_SUITE_P(, VectorCodec, all_isas(), isa_name);

TEST_P(VectorCodec, DecodesEveryCode) {
  const Tensor one = Tensor::vector(DType::Float32, {1});
  for (const DType dtype : kCodeTypes) {
    const Tensor codes = every_code(dtype);
    const Tensor out = Tensor::output(DType::Float32, {1, 256});
    dequantize({}, {codes, one}, out);
    EXPECT_TRUE(out.holds([&](auto, auto code) { return decode(code, dtype); }));
  }
}

TEST_P(VectorCodec, EncodesEveryBoundary) {
  const Tensor one = Tensor::vector(DType::Float32, {1});
  for (const DType dtype : kCodeTypes) {
    const std::vector<double> values = boundaries(dtype);
    const Tensor input = Tensor::input(DType::Float32, {1, std::ssize(values)},
                                       [&](auto, auto column) { return values[column]; });
    const Tensor codes = Tensor::output(dtype, {1, input.columns()});
    quantize_rows_with_scales({}, input, one, codes);
    EXPECT_TRUE(codes.holds([&](auto, auto column) { return input.at(0, column); }));
  }
}

TEST_P(VectorCodec, TruncatesEveryBoundary) {
  const std::vector<double> values = boundaries(DType::Int8);
  const Tensor input = Tensor::input(DType::Float32, {1, std::ssize(values)},
                                     [&](auto, auto column) { return values[column]; });
  const Tensor codes = Tensor::output(DType::Int8, {1, input.columns()});
  quantize_rows_with_scales({}, input, Tensor::vector(DType::Float32, {1}), codes,
                            {.rounding = Rounding::Truncate});
  EXPECT_TRUE(codes.holds([&](auto, auto column) { return std::trunc(input.at(0, column)); }));
}

// With one value a row and a largest code of 1, each scale is that value's magnitude.
TEST_P(VectorCodec, ReadsEverySixteenBitFloat) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    const Tensor input = every_code(dtype);
    const std::int64_t count = input.columns();
    const Tensor codes = Tensor::output(DType::Int8, {count, 1});
    const Tensor scales = Tensor::output(DType::Float32, {count});
    quantize_rows({}, TensorView::contiguous(input.view().data, dtype, {count, 1}), codes, scales,
                  {.max_code = 1.0F});
    EXPECT_TRUE(scales.holds(
        [&](auto, auto code) { return input.at(0, code) == 0 ? 1 : std::abs(input.at(0, code)); }));
    EXPECT_TRUE(
        codes.holds([&](auto code, auto) { return input.at(0, code) / scales.at(0, code); }));
  }
}

// A code of 1 dequantizes to its row's scale.
TEST_P(VectorCodec, WritesEverySixteenBitBoundary) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    const Tensor scales = Tensor::vector(DType::Float32, boundaries(dtype));
    const Shape shape = {scales.columns(), 1};
    const Tensor out = Tensor::output(dtype, shape);
    dequantize({}, {Tensor::input(DType::Int8, shape, [](auto, auto) { return 1; }), scales}, out);
    EXPECT_TRUE(out.holds([&](auto row, auto) { return scales.at(0, row); }));
  }
}

}  // namespace
}  // namespace narrowbit::test
