// Each layout of each operand, in memory where a sanitizer sees a stray access.
#include "narrowbit/grouped_matmul.hpp"

#include <cstdint>

#include "support/each_isa.hpp"
#include "support/refusal.hpp"
#include "support/tensor.hpp"

namespace narrowbit::test {
namespace {

using std::int64_t;

constexpr int64_t kExperts = 3;
constexpr int64_t kRoutes = 2;

// Small integers and powers of two, so that every result is exact.
struct Operands {
  Tensor a, a_scales, ids, weight, weight_scales, bias;

  Operands(int64_t tokens, int64_t n, int64_t k, Layout layout)
      : a(Tensor::input(
            DType::Int8, {tokens, k}, [](auto r, auto c) { return 9 * noise(r, c, 1); }, layout)),
        a_scales(Tensor::input(
            DType::Float32, {tokens, 1}, [](auto r, auto) { return 1 << r % 3; }, layout)),
        // From -1 to kExperts.
        ids(Tensor::input(DType::Int32, {tokens, kRoutes},
                          [](auto r, auto c) { return (r + 3 * c) % 5 - 1; })),
        weight(Tensor::input(DType::Int8, {kExperts, n, k},
                             [](auto r, auto c) { return 9 * noise(r, c, 2); })),
        weight_scales(Tensor::input(DType::Float32, {kExperts, n, 1},
                                    [](auto r, auto) { return 1 << r % 4; })),
        bias(Tensor::input(DType::Float32, {kExperts, n},
                           [](auto r, auto c) { return 7 * r - c; })) {}

  [[nodiscard]] RoutedTokens tokens() const { return {a, a_scales.view(), ids}; }
  [[nodiscard]] ExpertWeights experts() const { return {weight, weight_scales, bias.view()}; }

  [[nodiscard]] double result(int64_t row, int64_t column) const {
    const int64_t token = row / kRoutes;
    const auto expert = static_cast<int64_t>(ids.at(token, row % kRoutes));
    if (expert < 0 || expert >= kExperts) return 0;
    const int64_t channel = expert * bias.columns() + column;
    double sum = 0;
    for (int64_t i = 0; i < a.columns(); ++i) sum += a.at(token, i) * weight.at(channel, i);
    return sum * a_scales.at(token, 0) * weight_scales.at(channel, 0) + bias.at(expert, column);
  }
};

class GroupedMatmulTest : public EachIsa {};
INSTANTIATE_TEST_SUITE_P(, GroupedMatmulTest, all_isas(), isa_name);

TEST_P(GroupedMatmulTest, EachRowMeetsItsExpert) {
  struct Size {
    int64_t tokens, n, k;
  };
  for (const auto [tokens, n, k] :
       {Size{1, 1, 1}, {7, 33, 77}, {90, 13, 130}, {5, 4, 0}, {2600, 2, 3}}) {
    for (const Layout layout : kLayouts) {
      const Operands given(tokens, n, k, layout);
      const Tensor out = Tensor::output(DType::Float32, {tokens * kRoutes, n}, layout);
      grouped_matmul({}, given.tokens(), given.experts(), out);
      EXPECT_TRUE(out.holds([&](auto r, auto c) { return given.result(r, c); })) << describe(out);
    }
  }
}

TEST(GroupedMatmulArguments, WhatCannotBeStackedIsRefused) {
  const Operands given(4, 8, 16, Layout::Dense);
  const Tensor out = Tensor::output(DType::Float32, {4, kRoutes, 8});
  const auto refuses = [&](const char* name, const auto& damage) {
    RoutedTokens tokens = given.tokens();
    ExpertWeights experts = given.experts();
    damage(tokens, experts);
    expect_refusal({name}, [&] { grouped_matmul({}, tokens, experts, out); });
  };
  refuses("`weight`", [](auto&, auto& experts) { experts.codes.strides[0] = 0; });
  refuses("`weight_scales`", [](auto&, auto& experts) { experts.scales.strides[0] = 0; });
  refuses("`weight_scales`", [](auto&, auto& experts) { experts.scales.shape[1] = 1; });
  refuses("`bias`", [](auto&, auto& experts) { experts.bias->strides[0] = 0; });
  refuses("`expert_ids`", [](auto& tokens, auto&) { tokens.expert_ids.strides[0] = 0; });
  refuses("`expert_ids`", [](auto& tokens, auto&) { tokens.expert_ids.shape[0] = 3; });
  refuses("`out`", [&](auto& tokens, auto&) { tokens.expert_ids.data = out.view().data; });
  EXPECT_TRUE(out.is_untouched());
}

}  // namespace
}  // namespace narrowbit::test
