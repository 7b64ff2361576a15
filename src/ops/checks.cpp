#include "ops/checks.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>

#include "formats/arithmetic.hpp"
#include "ops/overlap.hpp"

namespace narrowbit::ops {
namespace {

std::span<const std::int64_t> sizes_of(const TensorView& view) {
  return {view.shape.data(), static_cast<std::size_t>(view.rank)};
}

std::string strides_text(const TensorView& view) {
  return "strides " + shape_text({view.strides.data(), static_cast<std::size_t>(view.rank)}) +
         " for shape " + shape_text(view);
}

std::string quoted(const char* name) { return std::string("`") + name + "`"; }

// Elements from the first to just past the last.
std::int64_t extent(const TensorView& view) {
  std::int64_t last = 0;
  for (int axis = 0; axis < view.rank; ++axis) last += (view.shape[axis] - 1) * view.strides[axis];
  return view.numel() == 0 ? 0 : last + 1;
}

// True if each axis steps over all that the finer axes cover.
bool axes_nest(const TensorView& view) {
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    std::int64_t covered = 0;
    for (int finer = 0; finer < view.rank; ++finer) {
      if (finer != axis && view.strides[finer] <= view.strides[axis]) {
        covered += (view.shape[finer] - 1) * view.strides[finer];
      }
    }
    if (view.strides[axis] <= covered) return false;
  }
  return true;
}

// The rows of an [m, k, n] view can interleave, and still never touch.
bool rows_are_disjoint(const TensorView& view) {
  if (view.rank != 3 || view.strides[2] == 0) return false;
  const std::int64_t length = (view.shape[2] - 1) * view.strides[2] + 1;
  const std::int64_t outer_stride = view.strides[0];
  if (outer_stride < length) return false;
  for (std::int64_t inner = 1; inner < view.shape[1]; ++inner) {
    const std::int64_t offset = inner * view.strides[1];
    const std::int64_t nearest =
        smaller((offset + outer_stride / 2) / outer_stride, view.shape[0] - 1);
    if (std::abs(offset - nearest * outer_stride) < length) return false;
  }
  return true;
}

}  // namespace

std::string shape_text(std::span<const std::int64_t> sizes) {
  std::string text;
  for (const std::int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string shape_text(const TensorView& view) { return shape_text(sizes_of(view)); }

void Argument::fail(const std::string& given, const std::string& needed) const {
  throw std::invalid_argument(std::string(operation_) + ": " + quoted(name_) + " has " + given +
                              ", but needs " + needed);
}

void Argument::fail_shape(const std::string& needed) const {
  fail("shape " + shape_text(view_), needed);
}

Argument Argument::dtype(DTypes allowed) const {
  if (std::ranges::find(allowed, view_.dtype) != allowed.end()) return *this;
  std::string names = to_string(allowed[0]);
  for (std::size_t i = 1; i < allowed.size(); ++i) {
    names += (i + 1 == allowed.size() ? " or " : ", ") + to_string(allowed[i]);
  }
  fail("dtype " + to_string(view_.dtype), names);
}

Argument Argument::rank(int least, int most) const {
  if (view_.rank >= least && view_.rank <= most) return *this;
  fail_shape(std::to_string(least) + (least == most ? "" : " to " + std::to_string(most)) +
             " dimensions");
}

Argument Argument::shape(std::initializer_list<std::int64_t> needed) const {
  if (!std::ranges::equal(sizes_of(view_), needed)) fail_shape(shape_text(needed));
  return *this;
}

Argument Argument::shaped_like(const Argument& other) const {
  if (!std::ranges::equal(sizes_of(view_), sizes_of(other.view_))) {
    fail_shape(shape_text(other.view_) + " like " + quoted(other.name_));
  }
  return *this;
}

Argument Argument::elements(std::int64_t needed) const {
  if (view_.numel() != needed) {
    fail_shape(std::to_string(needed) + (needed == 1 ? " element" : " elements"));
  }
  return *this;
}

Argument Argument::contiguous() const {
  if (!view_.is_contiguous()) fail(strides_text(view_), "to be contiguous");
  return *this;
}

Argument Argument::writable() const {
  if (view_.numel() != 0 && !axes_nest(view_) && !rows_are_disjoint(view_)) {
    fail(strides_text(view_), "elements that do not overlap");
  }
  return *this;
}

Argument Argument::apart_from(const Argument& other) const {
  const auto bytes = [](const TensorView& view) {
    const auto begin = reinterpret_cast<std::uintptr_t>(view.data);
    return std::array{begin, begin + extent(view) * element_bytes(view.dtype)};
  };
  const auto [begin, end] = bytes(view_);
  const auto [other_begin, other_end] = bytes(other.view_);
  if (larger(begin, other_begin) >= smaller(end, other_end)) return *this;
  // Two views of one buffer may use each other's gaps.
  if (!share_a_byte(view_, other.view_)) return *this;
  fail("memory in common with " + quoted(other.name_), "its own");
}

Argument Call::operator()(const char* name, const TensorView& view) {
  const Argument argument(operation_, name, view);
  if (view.rank < 0 || view.rank > kMaxRank) {
    argument.fail("rank " + std::to_string(view.rank), "0 to " + std::to_string(kMaxRank));
  }
  if (first_name_ == nullptr) {
    first_name_ = name;
    device_ = view.device;
  } else if (view.device != device_) {
    argument.fail("device " + to_string(view.device),
                  to_string(device_) + " like " + quoted(first_name_));
  }
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] < 0 || view.strides[axis] < 0) {
      argument.fail(strides_text(view), "sizes and strides that are not negative");
    }
  }
  if (view.numel() == 0) return argument;
  if (view.data == nullptr) argument.fail("a null data pointer", "memory");
  if (reinterpret_cast<std::uintptr_t>(view.data) % element_bytes(view.dtype) != 0) {
    argument.fail("a misaligned address", "a multiple of its element size");
  }
  return argument;
}

void Call::check_finite(const char* name, float value) const {
  if (!is_finite(value))
    fail(quoted(name) + " is " + std::to_string(value) + ", but needs to be finite");
}

void Call::fail(const std::string& message) const {
  throw std::invalid_argument(std::string(operation_) + ": " + message);
}

}  // namespace narrowbit::ops
