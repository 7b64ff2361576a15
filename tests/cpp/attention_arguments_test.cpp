// Bad arguments to attention and to the quantizers of its operands.
#include <cmath>
#include <cstdint>

#include "narrowbit/narrowbit.hpp"
#include "support/attention.hpp"
#include "support/refusal.hpp"

namespace narrowbit::test {
namespace {

struct Operands {
  TensorView query, key, value, out;
  AttentionOptions options;
};

void expect_attention_refused(const std::vector<std::string>& words,
                              const std::function<void(Operands&)>& spoil) {
  const AttentionCase test({5, 7, 8, 8, 4, 2});
  Operands call{test.query, test.key, test.value, test.out, {.log_sum_exp = test.log_sum_exp}};
  spoil(call);
  expect_refusal(words,
                 [&] { attention({}, call.query, call.key, call.value, call.options, call.out); });
  EXPECT_TRUE(test.out.is_untouched() && test.log_sum_exp.is_untouched());
}

TEST(BadAttention, Operands) {
  expect_attention_refused({"`query`", "4 dimensions"}, [](Operands& o) { o.query.rank = 3; });
  expect_attention_refused({"`query`", "int8"}, [](Operands& o) { o.query.dtype = DType::Int8; });
  expect_attention_refused({"`value`", "float32"},
                           [](Operands& o) { o.value.dtype = DType::Float16; });
  expect_attention_refused({"`query`", "256 channels"},
                           [](Operands& o) { o.query.shape[3] = 257; });
  expect_attention_refused({"`value`", "256 channels"}, [](Operands& o) { o.value.shape[3] = 0; });
  expect_attention_refused({"`key`", "8 channels"}, [](Operands& o) { o.key.shape[3] = 4; });
  expect_attention_refused({"`key`", "batch of 1"}, [](Operands& o) { o.key.shape[0] = 2; });
  expect_attention_refused({"`key`", "divides"}, [](Operands& o) { o.query.shape[1] = 3; });
  expect_attention_refused({"`key`", "divides"}, [](Operands& o) { o.key.shape[1] = 0; });
  expect_attention_refused({"`key`", "at most"}, [](Operands& o) { o.key.shape[2] = INT32_MAX; });
  expect_attention_refused({"`value`", "tokens"}, [](Operands& o) { o.value.shape[2] = 6; });
}

TEST(BadAttention, Outputs) {
  expect_attention_refused({"`out`", "[1, 4, 5, 8]"}, [](Operands& o) { o.out.shape[2] = 4; });
  expect_attention_refused({"`out`", "overlap"}, [](Operands& o) { o.out.strides[1] = 0; });
  expect_attention_refused({"`out`", "`query`"}, [](Operands& o) { o.out = o.query; });
  expect_attention_refused({"`log_sum_exp`", "`value`"}, [](Operands& o) {
    o.options.log_sum_exp = TensorView::contiguous(o.value.data, DType::Float32, {1, 4, 5});
  });
}

TEST(BadAttention, Options) {
  expect_attention_refused({"`scale`", "finite"}, [](Operands& o) { o.options.scale = NAN; });
  expect_attention_refused({"`causal`"}, [](Operands& o) { o.options.causal = Causal{3}; });
  expect_attention_refused({"`mask`", "[1, 4, 5, 7]"}, [](Operands& o) { o.options.mask = o.key; });
  expect_attention_refused({"`mask`", "int32"}, [](Operands& o) {
    o.options.mask = TensorView::contiguous(o.key.data, DType::Int32, {7});
  });
}

TEST(BadAttention, PackedSequences) {
  const auto expect_starts_refused =
      [](const std::vector<std::string>& words, const std::vector<std::int32_t>& queries,
         const std::vector<std::int32_t>& keys, bool has_mask = false) {
        expect_attention_refused(words, [&](Operands& o) {
          o.options.packed = {
              TensorView::contiguous(queries.data(), DType::Int32, {std::ssize(queries)}),
              TensorView::contiguous(keys.data(), DType::Int32, {std::ssize(keys)})};
          if (has_mask) o.options.mask = TensorView::contiguous(o.key.data, DType::Float32, {7});
        });
      };
  expect_starts_refused({"`query_starts`", "2 at index 2"}, {0, 3, 2}, {0, 3, 7});
  expect_starts_refused({"`query_starts`", "-1 at index 0"}, {-1, 5}, {0, 7});
  expect_starts_refused({"`key_starts`", "7 tokens"}, {0, 5}, {0, 8});
  expect_starts_refused({"`key_starts`", "like `query_starts`"}, {0, 5}, {0, 3, 7});
  expect_starts_refused({"`query_starts`", "one element more"}, {}, {});
  expect_starts_refused({"`mask`", "packed"}, {0, 5}, {0, 7}, true);
}

TEST(BadAttention, Quantizers) {
  const Tensor input = Tensor::input(DType::Float16, {1, 2, 70, 8}, [](auto, auto) { return 1; });
  const Tensor mean = Tensor::output(DType::Float16, {1, 2, 8});
  const Tensor codes = Tensor::output(DType::Int8, {1, 2, 70, 8});
  const Tensor scales = Tensor::output(DType::Float32, {1, 2, 2});
  const auto groups = [&](const TokenGroupOptions& options) {
    return [&, options] { quantize_token_groups({}, input, codes, scales, options); };
  };
  expect_refusal({"`group_size`", "48"}, groups({.group_size = 48}));
  expect_refusal({"`pad_to`", "96"}, groups({.pad_to = 96}));
  expect_refusal({"`scales`", "[1, 2, 4]"}, groups({.pad_to = 256}));
  expect_refusal({"`factor`", "finite"}, groups({.factor = INFINITY}));
  expect_refusal({"`mean`", "`factor`"}, groups({.mean = mean, .factor = 2}));
  expect_refusal({"`mean`", "[1, 2, 8]"}, groups({.mean = input}));
  expect_refusal({"`smoothed`", "`input`"}, [&] { subtract_mean({}, input, input, mean); });
  expect_refusal({"`input`", "bfloat16"}, [&] { subtract_mean({}, codes, input, mean); });

  const Tensor channel_scales = Tensor::output(DType::Float32, {1, 2, 8});
  const auto channels = [&](std::int64_t tokens, Layout layout, const ChannelOptions& options) {
    return [&, tokens, layout, options] {
      quantize_channels({}, input, Tensor::output(DType::Float8E4M3, {1, 2, 8, tokens}, layout),
                        channel_scales, options);
    };
  };
  expect_refusal({"`codes`", "[1, 2, 8, 128]"}, channels(70, Layout::Dense, {}));
  expect_refusal({"`codes`", "last stride"}, channels(128, Layout::Spread, {}));
  expect_refusal({"`max_code`", "positive"}, channels(128, Layout::Dense, {.max_code = 0}));
  expect_refusal({"`means`", "`scales`"}, channels(128, Layout::Dense, {.means = channel_scales}));
  EXPECT_TRUE(mean.is_untouched() && codes.is_untouched() && scales.is_untouched() &&
              channel_scales.is_untouched());
}

}  // namespace
}  // namespace narrowbit::test
