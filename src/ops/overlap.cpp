// A byte is in both views if steps forward from the start of one, and steps back from the end of
// the other, together cover the distance between those two places.
#include "ops/overlap.hpp"

#include <array>
#include <cstdint>

#include "formats/arithmetic.hpp"

namespace narrowbit::ops {
namespace {

// The axes of both views, in bytes and from the shortest stride up.
class Steps {
 public:
  // Returns the offset of the view's last byte.
  std::int64_t add(const TensorView& view) {
    const std::int64_t size = element_bytes(view.dtype);
    std::int64_t last = add_axis(1, size - 1);
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      if (view.shape[axis] > 1) last += add_axis(view.strides[axis] * size, view.shape[axis] - 1);
    }
    reach_ += last;
    return last;
  }

  [[nodiscard]] bool can_cover(std::int64_t distance) const {
    return distance >= 0 && distance <= reach_ && can_cover(distance, count_, reach_);
  }

 private:
  struct Axis {
    std::int64_t stride;
    std::int64_t most;  // steps
  };

  // Axes of one stride become one, so slices of one tensor cost the same at any size.
  std::int64_t add_axis(std::int64_t stride, std::int64_t most) {
    if (stride * most == 0) return 0;
    int place = 0;
    while (place < count_ && axes_[place].stride < stride) ++place;
    if (place == count_ || axes_[place].stride != stride) {
      for (int moved = count_++; moved > place; --moved) axes_[moved] = axes_[moved - 1];
      axes_[place] = {stride, 0};
    }
    axes_[place].most += most;
    return stride * most;
  }

  // With the first `count` axes, which go as far as `reach`. Of the longest stride it tries only
  // the numbers of steps that leave the shorter ones no more than they reach.
  [[nodiscard]] bool can_cover(std::int64_t distance, int count, std::int64_t reach) const {
    if (distance == 0) return true;
    const auto [stride, most] = axes_[count - 1];
    const std::int64_t rest = reach - stride * most;
    for (std::int64_t taken = smaller(most, distance / stride);
         taken >= 0 && distance - taken * stride <= rest; --taken) {
      if (can_cover(distance - taken * stride, count - 1, rest)) return true;
    }
    return false;
  }

  std::array<Axis, 2 * kMaxRank + 1> axes_;
  int count_ = 0;
  std::int64_t reach_ = 0;
};

}  // namespace

bool share_a_byte(const TensorView& first, const TensorView& second) {
  const auto start = [](const TensorView& view) {
    return reinterpret_cast<std::intptr_t>(view.data);
  };
  Steps steps;
  steps.add(first);
  const std::int64_t last = steps.add(second);
  return steps.can_cover(start(second) - start(first) + last);
}

}  // namespace narrowbit::ops
