// Argument checks. Each message names the operation, the argument, what it has and what is needed.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>

#include "narrowbit/tensor.hpp"

namespace narrowbit::ops {

using DTypes = std::span<const DType>;
inline constexpr DType kFloats[] = {DType::Float16, DType::BFloat16, DType::Float32};
inline constexpr DType kCodes[] = {DType::Int8, DType::Float8E4M3, DType::Float8E4M3Fnuz};
inline constexpr DType kMatmulCodes[] = {DType::Int8, DType::Float8E4M3};
inline constexpr DType kIndices[] = {DType::Int32, DType::Int64};

std::string shape_text(std::span<const std::int64_t> sizes);
std::string shape_text(const TensorView& view);

// One tensor argument; its checks chain. Nothing is allocated unless one fails.
class Argument {
 public:
  Argument(const char* operation, const char* name, const TensorView& view)
      : operation_(operation), name_(name), view_(view) {}

  [[noreturn]] void fail(const std::string& given, const std::string& needed) const;
  [[noreturn]] void fail_shape(const std::string& needed) const;

  Argument dtype(DTypes allowed) const;
  Argument dtype(DType needed) const { return dtype(DTypes(&needed, 1)); }
  Argument rank(int least, int most) const;
  Argument rank(int needed) const { return rank(needed, needed); }
  Argument shape(std::initializer_list<std::int64_t> needed) const;
  Argument shaped_like(const Argument& other) const;
  Argument elements(std::int64_t needed) const;
  Argument contiguous() const;
  // No two elements may share an address.
  Argument writable() const;
  // Kernels read and write in no fixed order, so an output may not lie on an input.
  Argument apart_from(const Argument& other) const;
  Argument apart_from(const char* name, const std::optional<TensorView>& other) const {
    return other ? apart_from({operation_, name, *other}) : *this;
  }

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] const TensorView& view() const { return view_; }
  const TensorView* operator->() const { return &view_; }

 private:
  const char* operation_;
  const char* name_;
  const TensorView& view_;
};

// One call of an operation. Its first tensor sets the device for the rest.
class Call {
 public:
  explicit Call(const char* operation) : operation_(operation) {}

  // Checks what holds for every tensor: device, sizes, strides and the pointer.
  Argument operator()(const char* name, const TensorView& view);
  [[noreturn]] void fail(const std::string& message) const;
  void check_finite(const char* name, float value) const;
  [[nodiscard]] Device device() const { return device_; }

 private:
  const char* operation_;
  const char* first_name_ = nullptr;
  Device device_;
};

}  // namespace narrowbit::ops
