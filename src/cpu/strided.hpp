// Lets kernels that need contiguous memory work on rows of any column stride.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/scratch.hpp"
#include "narrowbit/tensor.hpp"
#include "problems/matrix.hpp"

namespace narrowbit::cpu {

// Strides are in elements of 1, 2 or 4 bytes.
void copy_strided(const void* source, std::int64_t source_stride, void* out,
                  std::int64_t out_stride, std::int64_t count, int element_size);

// Hands out runs of up to `capacity` elements: in place if they are contiguous, else through a
// copy. Offsets are in elements from `data`. One object serves one thread.
class Runs {
 public:
  Runs(const void* data, DType dtype, std::int64_t column_stride, std::int64_t capacity)
      : data_(static_cast<std::byte*>(const_cast<void*>(data))),
        element_size_(element_bytes(dtype)),
        stride_(column_stride),
        copy_(column_stride == 1 ? 0 : capacity * element_size_) {}

  Runs(const Matrix& matrix, std::int64_t capacity)
      : Runs(matrix.data, matrix.dtype, matrix.column_stride, capacity) {}

  // Valid until the next call.
  template <class T = void>
  const T* read(std::int64_t offset, std::int64_t count) {
    void* run = data_ + offset * element_size_;
    if (stride_ == 1) return static_cast<const T*>(run);
    void* copy = copy_.data();
    copy_strided(run, stride_, copy, 1, count, element_size_);
    return static_cast<const T*>(copy);
  }

  // `fill` is given contiguous memory and must write all `count` elements.
  template <class T = void, class Fill>
  void write(std::int64_t offset, std::int64_t count, const Fill& fill) {
    void* run = data_ + offset * element_size_;
    void* contiguous = stride_ == 1 ? run : copy_.data();
    fill(static_cast<T*>(contiguous));
    if (stride_ != 1) copy_strided(contiguous, 1, run, stride_, count, element_size_);
  }

 private:
  std::byte* data_;
  int element_size_;
  std::int64_t stride_;
  Scratch<std::byte> copy_;
};

// Elementwise passes cut rows into runs of this length, whose floats (16 KiB) stay in L1.
inline constexpr std::int64_t kRunLength = 4096;

// Calls `body(begin, count)` for each run of at most `length` in [0, total).
template <class Body>
void for_each_run(std::int64_t total, std::int64_t length, const Body& body) {
  for (std::int64_t begin = 0; begin < total; begin += length) {
    body(begin, smaller(length, total - begin));
  }
}

}  // namespace narrowbit::cpu
