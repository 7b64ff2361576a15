// The check that an output lies on no other argument, against a list of each view's bytes.
#include <gtest/gtest.h>

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <random>
#include <stdexcept>

#include "ops/checks.hpp"

namespace narrowbit::ops {
namespace {

constexpr std::size_t kBytes = 2048;
using Bytes = std::bitset<kBytes>;

bool is_refused(const TensorView& out, const TensorView& input) {
  try {
    Argument("test", "out", out).apart_from("input", input);
  } catch (const std::invalid_argument&) {
    return true;
  }
  return false;
}

class Overlap : public testing::Test {
 protected:
  TensorView random_view() {
    constexpr DType kTypes[] = {DType::Int8, DType::Float16, DType::Float32};
    TensorView view;
    view.dtype = kTypes[random_() % 3];
    view.data = memory_.data() + random_() % 24 * element_bytes(view.dtype);
    view.rank = static_cast<int>(random_() % 5);
    for (int axis = 0; axis < view.rank; ++axis) {
      view.shape[axis] = static_cast<std::int64_t>(random_() % 5);
      view.strides[axis] = static_cast<std::int64_t>(random_() % 32);
    }
    return view;
  }

  Bytes bytes_of(const TensorView& view) const {
    Bytes bytes;
    const int size = element_bytes(view.dtype);
    for (std::int64_t element = 0; element < view.numel(); ++element) {
      std::int64_t offset = static_cast<std::byte*>(view.data) - memory_.data(), rest = element;
      for (int axis = 0; axis < view.rank; rest /= view.shape[axis++]) {
        offset += rest % view.shape[axis] * view.strides[axis] * size;
      }
      for (int byte = 0; byte < size; ++byte) bytes.set(offset + byte);
    }
    return bytes;
  }

  alignas(4) std::array<std::byte, kBytes> memory_{};
  std::mt19937 random_{0};
};

TEST_F(Overlap, IsRefusedExactlyIfAByteIsShared) {
  int shared = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const TensorView out = random_view(), input = random_view();
    const bool expected = (bytes_of(out) & bytes_of(input)).any();
    ASSERT_EQ(is_refused(out, input), expected) << "in trial " << trial;
    shared += expected;
  }
  EXPECT_GT(shared, 1000);
}

TEST_F(Overlap, ColumnSlicesOfAnySize) {
  const auto columns = [&](int start, int count) {
    TensorView view = TensorView::contiguous(&memory_[start], DType::Int8, {1LL << 36, count});
    view.strides[0] = 1024;
    return view;
  };
  EXPECT_FALSE(is_refused(columns(0, 512), columns(512, 512)));
  EXPECT_TRUE(is_refused(columns(0, 513), columns(512, 512)));
  EXPECT_TRUE(is_refused(columns(0, 512), columns(512, 513)));
}

}  // namespace
}  // namespace narrowbit::ops
