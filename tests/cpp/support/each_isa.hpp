// A fixture that runs each test once for every instruction set.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "narrowbit/runtime.hpp"

namespace narrowbit::test {

class EachIsa : public testing::TestWithParam<CpuIsa> {
 protected:
  void SetUp() override {
    if (GetParam() > best_cpu_isa()) {
      GTEST_SKIP() << "this processor or build has no " << to_string(GetParam());
    }
    limit_cpu_isa(GetParam());
    ASSERT_EQ(active_cpu_isa(), GetParam());
  }

  void TearDown() override { limit_cpu_isa(previous_); }

 private:
  CpuIsa previous_ = active_cpu_isa();
};

inline auto all_isas() { return testing::Values(CpuIsa::Portable, CpuIsa::Avx2, CpuIsa::Avx512); }

inline std::string isa_name(const testing::TestParamInfo<CpuIsa>& info) {
  return to_string(info.param);
}

}  // namespace narrowbit::test
