// The choice of instruction set, and threads.
#include "narrowbit/runtime.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cpu/parallel.hpp"
#include "narrowbit/matmul.hpp"
#include "support/attention.hpp"
#include "support/four_bit.hpp"
#include "support/tensor.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace narrowbit::test {
namespace {

TEST(Isa, NamesRoundTrip) {
  EXPECT_EQ(parse_cpu_isa("portable"), CpuIsa::Portable);
  EXPECT_EQ(parse_cpu_isa("avx2"), CpuIsa::Avx2);
  EXPECT_EQ(parse_cpu_isa(to_string(CpuIsa::Avx512)), CpuIsa::Avx512);
  EXPECT_THROW(parse_cpu_isa("sse"), std::invalid_argument);
}

TEST(Isa, ALimitNeverRaisesItAboveTheProcessor) {
  const CpuIsa previous = active_cpu_isa();
  limit_cpu_isa(CpuIsa::Portable);
  EXPECT_EQ(active_cpu_isa(), CpuIsa::Portable);
  limit_cpu_isa(CpuIsa::Avx512);
  EXPECT_EQ(active_cpu_isa(), best_cpu_isa());
  limit_cpu_isa(previous);
}

[[noreturn]] void report_isa_under(const char* value) {
  setenv("NARROWBIT_CPU_ISA", value, 1);
  try {
    std::cerr << "using " << to_string(active_cpu_isa());
  } catch (const std::invalid_argument& error) {
    std::cerr << error.what();
  }
  std::_Exit(0);
}

// The variable is read once, so each case needs a new process.
TEST(IsaDeathTest, TheEnvironmentCapsItOrIsRefusedByName) {
  testing::FLAGS_gtest_death_test_style = "threadsafe";
  EXPECT_EXIT(report_isa_under("portable"), testing::ExitedWithCode(0), "using portable");
  EXPECT_EXIT(report_isa_under("avx3"), testing::ExitedWithCode(0), "NARROWBIT_CPU_ISA is 'avx3'");
}

// More threads than the machine may have cores.
class ManyThreads : public testing::Test {
 protected:
  void SetUp() override {
#ifdef _OPENMP
    use_threads(16);
    ASSERT_EQ(cpu_threads(), 16);
#else
    GTEST_SKIP() << "this build has no OpenMP";
#endif
  }

  void TearDown() override { use_threads(previous_); }

  static void use_threads([[maybe_unused]] int count) {
#ifdef _OPENMP
    omp_set_num_threads(count);
#endif
  }

 private:
  int previous_ = cpu_threads();
};

TEST_F(ManyThreads, RangesCoverEachItemOnce) {
  for (const std::int64_t count : {0, 1, 5, 6, 1000}) {
    std::vector<std::atomic<int>> visits(count);
    cpu::parallel_for(count, 3, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) ++visits.at(i);
    });
    EXPECT_TRUE(std::ranges::all_of(visits, [](const auto& times) { return times == 1; })) << count;
  }
}

TEST_F(ManyThreads, AttentionGivesTheBitsOfOneThread) {
  const AttentionSizes sizes{150, 700, 24, 24, 8, 4};
  const AttentionCase shared(sizes);
  const AttentionCase alone(sizes);
  shared.run();
  use_threads(1);
  alone.run();
  EXPECT_TRUE(shared.out.holds([&](auto row, auto column) { return alone.out.at(row, column); }));
}

TEST_F(ManyThreads, AnExceptionReachesTheCaller) {
  const auto fail_late = [](std::int64_t begin, std::int64_t /*end*/) {
    if (begin > 500) throw std::length_error("late");
  };
  EXPECT_THROW(cpu::parallel_for(1000, 1, fail_late), std::length_error);
}

TEST_F(ManyThreads, FloatProductsDoNotDependOnTheThreadCount) {
  const Values values = [](auto r, auto c) { return 100 * noise(r, c, 1); };
  const Tensor weight = Tensor::input(DType::Float8E4M3, {500, 700}, values);
  const Tensor scales = Tensor::input(DType::Float32, {500}, values);
  for (const std::int64_t m : {3, 150}) {
    const Tensor input = Tensor::input(DType::Float32, {m, 700}, values);
    const auto product_on = [&](int threads) {
      use_threads(threads);
      Tensor out = Tensor::output(DType::Float32, {m, 500});
      linear({}, input, {{weight, scales}, ActivationScheme::Float}, out);
      return out;
    };
    const Tensor serial = product_on(1);
    EXPECT_TRUE(product_on(16).holds([&](auto r, auto c) { return serial.at(r, c); }));
  }
}

TEST_F(ManyThreads, FourBitResultsDoNotDependOnTheThreadCount) {
  const FourBitCase shape{FourBitFormat::Nf4, 700, 4128, 32, DType::UInt8};
  const Values values = [](auto r, auto c) { return std::exp(20 * noise(r, c, 1)); };
  const Tensor floats = Tensor::input(DType::Float32, {shape.rows, shape.columns}, values);
  const auto results_on = [&](int threads) {
    use_threads(threads);
    std::vector<Tensor> results;
    FourBitTensors weight = FourBitTensors::quantized(shape, floats);
    for (const std::int64_t m : {3, 40}) {
      results.push_back(Tensor::output(DType::Float32, {m, shape.rows}));
      linear_4bit({}, Tensor::input(DType::BFloat16, {m, shape.columns}, values), weight.matrix(),
                  {}, results.back());
    }
    results.push_back(std::move(weight.nested_offset));
    return results;
  };
  const std::vector<Tensor> serial = results_on(1);
  const std::vector<Tensor> parallel = results_on(16);
  for (std::size_t i = 0; i < serial.size(); ++i) {
    EXPECT_TRUE(parallel[i].holds([&](auto r, auto c) { return serial[i].at(r, c); }));
  }
}

}  // namespace
}  // namespace narrowbit::test
