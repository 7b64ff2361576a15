#include "support/attention.hpp"

#include <cfloat>
#include <cmath>
#include <functional>
#include <vector>

#include "support/each_isa.hpp"

namespace narrowbit::test {
namespace {

using std::int64_t;

constexpr Causal kDiagonals[] = {Causal::None, Causal::TopLeft, Causal::BottomRight};

void change(Tensor& tensor, const std::function<double(int64_t, int64_t, double)>& new_value) {
  for (int64_t r = 0; r < tensor.rows(); ++r) {
    for (int64_t c = 0; c < tensor.columns(); ++c)
      tensor.set(r, c, new_value(r, c, tensor.at(r, c)));
  }
}

void fill_from(Tensor& tensor, int64_t first_row, double filler) {
  change(tensor, [=](int64_t r, auto, double old) { return r < first_row ? old : filler; });
}

using Attending = EachIsa;
INSTANTIATE_TEST_SUITE_P(, Attending, all_isas(), isa_name);

TEST_P(Attending, SizesTypesAndLayouts) {
  int turn = 0;
  for (const AttentionSizes& sizes : std::vector<AttentionSizes>{{1, 1},
                                                                 {9, 9, 1},
                                                                 {1, 37, 64},
                                                                 {140, 259, 7, 33},
                                                                 {259, 130, 16},
                                                                 {20, 40, 256},
                                                                 {33, 70, 72, 160},
                                                                 {50, 45, 32, 32, 6, 2, 2},
                                                                 {5, 0}}) {
    for (const Causal causal : kDiagonals) {
      ++turn;
      AttentionCase test(sizes, kFloatTypes[(turn + turn / 3) % 3], kLayouts[turn % 4]);
      test.options = {.causal = causal, .smooth_keys = turn % 5 != 0};
      EXPECT_TRUE(test.is_near_exact()) << describe(test.query) << ", turn " << turn;
    }
  }
}

TEST_P(Attending, ScalesOfAnySign) {
  for (const float scale : {0.05F, 0.0F, -0.2F}) {
    AttentionCase test({40, 150});
    test.options = {.scale = scale, .causal = Causal::BottomRight};
    EXPECT_TRUE(test.is_near_exact()) << scale;
  }
}

TEST_P(Attending, MasksOfEveryTypeBroadcast) {
  constexpr DType kTypes[] = {DType::UInt8, DType::Float32, DType::Float16, DType::UInt8,
                              DType::BFloat16};
  for (int axes = 0; axes < 16; ++axes) {
    AttentionCase test({19, 140, 16, 16, 4, 2, 2});
    Shape shape = {2, 4, 19, 140};
    for (int axis = 0; axis < 4; ++axis) shape[axis] = (axes >> axis & 1) != 0 ? 1 : shape[axis];
    const DType dtype = kTypes[axes % 5];
    test.mask = Tensor::input(
        dtype, shape,
        [&](int64_t r, int64_t c) {
          const double draw = noise(r, c, 4);
          const bool is_hidden = draw < -0.4 || r == 3;
          if (dtype == DType::UInt8) return is_hidden ? 0.0 : 1.0;
          return is_hidden ? -HUGE_VAL : 2 * draw;
        },
        kLayouts[(axes + axes / 4) % 4]);
    test.options.causal = kDiagonals[axes % 3];
    EXPECT_TRUE(test.is_near_exact()) << describe(*test.mask);
  }
}

TEST_P(Attending, KeysThatNoQuerySeesMayHoldAnything) {
  for (const double filler : {std::nan(""), 1e30}) {
    for (const int64_t mask_rows : {0, 1, 70}) {
      AttentionCase test({70, 300});
      fill_from(test.key, 70, filler);
      fill_from(test.value, 70, filler);
      if (mask_rows == 0) {
        test.options.causal = Causal::TopLeft;
      } else {
        test.mask = Tensor::input(DType::UInt8, {1, 1, mask_rows, 300},
                                  [](auto, int64_t c) { return c < 70; });
      }
      EXPECT_TRUE(test.is_near_exact()) << filler << ", " << mask_rows;
    }
  }
}

TEST_P(Attending, AKeyThatOnlyAnEarlyQueryOfOneHeadSeesCounts) {
  AttentionCase test({40, 300, 24, 24, 2, 1});
  test.mask = Tensor::input(DType::UInt8, {1, 2, 40, 300},
                            [](int64_t r, int64_t c) { return r == 41 ? c == 200 : c < 100; });
  EXPECT_TRUE(test.is_near_exact());
}

TEST_P(Attending, TheLowestBiasHidesKeysButLeavesARowUniform) {
  AttentionCase test({70, 300});
  test.mask = Tensor::input(DType::Float32, {1, 1, 70, 300},
                            [](int64_t r, int64_t c) { return r == 5 || c >= 40 ? -FLT_MAX : 0; });
  fill_from(test.key, 40, 1e30);
  change(test.value, [](int64_t r, auto, double old) { return r < 40 ? old : old + 3; });
  EXPECT_TRUE(test.is_near_exact());
}

TEST_P(Attending, PackedSequencesAreIndependent) {
  for (const Causal causal : kDiagonals) {
    AttentionCase test({200, 220, 24, 24, 4, 2});
    test.query_starts = {3, 4, 4, 150, 160, 195};
    test.key_starts = {2, 30, 35, 170, 170, 200};
    test.options.causal = causal;
    // The keys of the sequence without queries, and those outside every sequence.
    const auto spoil = [](int64_t r, auto, double old) {
      const int64_t token = r % 220;
      return token < 2 || (token >= 30 && token < 35) || token >= 200 ? std::nan("") : old;
    };
    change(test.key, spoil);
    change(test.value, spoil);
    EXPECT_TRUE(test.is_near_exact());
  }
}

TEST_P(Attending, SmoothingRemovesAnOffsetThatKeysShare) {
  AttentionCase test({40, 200});
  change(test.key, [](auto, int64_t c, double old) { return c == 3 ? old + 500 : old; });
  EXPECT_TRUE(test.is_near_exact());
  test.options.smooth_keys = false;
  EXPECT_FALSE(test.is_near_exact());
}

TEST_P(Attending, OutlyingValuesDoNotCoarsenTheRest) {
  AttentionCase test({150, 150});
  test.options.causal = Causal::TopLeft;
  change(test.value, [](int64_t r, int64_t c, double old) {
    return std::ldexp(old, static_cast<int>(c % 5) * 10 + (r == 120 ? 14 : 0));
  });
  test.run();
  // Queries before the outlier must get what they get without it.
  AttentionCase before({120, 120});
  before.options.causal = Causal::TopLeft;
  before.run();
  for (int64_t i = 0; i < int64_t{120} * 24; ++i) {
    const int64_t c = i % 24;
    ASSERT_NEAR(std::ldexp(test.out.at(i / 24, c), static_cast<int>(c % 5) * -10),
                before.out.at(i / 24, c), 0.08)
        << i;
  }
}

// Each of them is less than half a code of the weights, and together they are an eighth.
TEST_P(Attending, ATailOfSmallWeightsKeepsItsMass) {
  AttentionCase test({8, 128});
  test.options.scale = 0;
  test.mask = Tensor::input(DType::Float32, {1, 1, 1, 128},
                            [](auto, int64_t c) { return c == 0 ? 0 : std::log(1e-3); });
  fill_from(test.value, 0, 1);
  EXPECT_TRUE(test.is_near_exact());
}

TEST_P(Attending, ConstantValuesComeBackWithoutOverflow) {
  for (const double constant : {100.0, 0.0, 1e38, 1e-30}) {
    AttentionCase test({3, 4096, 8});
    fill_from(test.query, 0, 0);
    fill_from(test.value, 0, constant);
    test.run();
    EXPECT_TRUE(test.out.is_near([=](auto, auto) { return constant; },
                                 [=](auto, auto) { return constant * 1e-5; }));
  }
}

TEST_P(Attending, HugeScoresPickOneKey) {
  AttentionCase test({150, 150, 64}, DType::Float16);
  change(test.key, [](auto, auto, double old) { return std::copysign(60000, old); });
  change(test.query, [&](int64_t r, int64_t c, auto) { return test.key.at(149 - r, c); });
  test.run();
  EXPECT_TRUE(test.out.is_near([&](int64_t r, int64_t c) { return test.value.at(149 - r, c); },
                               [](auto, auto) { return 0.01; }));
}

TEST_P(Attending, NanShowsWhereItBelongsAndNowhereElse) {
  for (const double bad : {std::nan(""), HUGE_VAL}) {
    AttentionCase test({10, 140, 5, 5, 4});
    test.query.set(2, 1, bad);
    test.key.set(140 + 7, 1, bad);
    test.value.set(2 * 140 + 7, 4, bad);
    test.run();
    for (int64_t i = 0; i < 200; ++i) {
      const int64_t r = i / 5;
      const bool is_reached = r == 2 || r / 10 == 1 || (r / 10 == 2 && i % 5 == 4);
      ASSERT_EQ(std::isfinite(test.out.at(r, i % 5)), !is_reached) << i;
    }
  }
}

}  // namespace
}  // namespace narrowbit::test
