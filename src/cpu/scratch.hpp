// Temporary memory for one call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "cpu/kernels/table.hpp"
#include "formats/arithmetic.hpp"

namespace narrowbit::cpu {

// An uninitialised buffer in the sense of kernels/table.hpp, starting on a cache line.
template <class T>
class Scratch {
 public:
  // Aligned by hand, since glibc's aligned allocation bypasses its per-thread cache.
  explicit Scratch(std::int64_t count) {
    if (count == 0) return;
    const std::size_t bytes = round_up(count, kChunk) * sizeof(T);
    std::size_t space = bytes + kCacheLine - 1;
    storage_ = std::make_unique_for_overwrite<std::byte[]>(space);
    void* start = storage_.get();
    data_ = static_cast<T*>(std::align(kCacheLine, bytes, start, space));
  }

  [[nodiscard]] T* data() const { return data_; }

 private:
  static constexpr std::size_t kCacheLine = 64;

  std::unique_ptr<std::byte[]> storage_;
  T* data_ = nullptr;
};

}  // namespace narrowbit::cpu
