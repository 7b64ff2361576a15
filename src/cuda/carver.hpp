// Cuts a workspace into aligned parts. Given no memory, it only measures.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/arithmetic.hpp"

namespace narrowbit::cuda {

class Carver {
 public:
  static constexpr int kAlignment = 256;

  explicit Carver(void* memory) : memory_(static_cast<char*>(memory)) {}

  // An empty part is null.
  template <class T>
  void take(T*& part, std::int64_t count) {
    part = memory_ == nullptr || count == 0 ? nullptr : reinterpret_cast<T*>(memory_ + used_);
    used_ += round_up(count * std::int64_t{sizeof(T)}, kAlignment);
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  char* memory_;
  std::size_t used_ = 0;
};

}  // namespace narrowbit::cuda
