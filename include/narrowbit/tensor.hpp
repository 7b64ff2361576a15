// A non-owning view of caller memory: the only tensor type that the library knows.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>

namespace narrowbit {

enum class DType : std::uint8_t {
  Float32,
  Float16,
  BFloat16,
  Float64,
  Int8,
  UInt8,
  Int32,
  Int64,
  Float8E4M3,      // e4m3fn: what "fp8" means everywhere in narrowbit
  Float8E4M3Fnuz,  // AMD gfx942's variant; quantizers write it, matmuls refuse it
};

enum class DeviceKind : std::uint8_t { Cpu, Cuda };

struct Device {
  DeviceKind kind = DeviceKind::Cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

inline constexpr int kMaxRank = 8;

struct TensorView {
  void* data = nullptr;
  DType dtype = DType::Float32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};  // in elements, never negative

  // A row-major view. Operations write only to the views that they document as outputs.
  static TensorView contiguous(const void* data, DType dtype,
                               std::initializer_list<std::int64_t> shape, Device device = {});

  [[nodiscard]] std::int64_t numel() const;
  [[nodiscard]] bool is_contiguous() const;
};

constexpr int element_bytes(DType dtype) {
  switch (dtype) {
    case DType::Float64:
    case DType::Int64:
      return 8;
    case DType::Float32:
    case DType::Int32:
      return 4;
    case DType::Float16:
    case DType::BFloat16:
      return 2;
    default:
      return 1;
  }
}

std::string to_string(DType dtype);
std::string to_string(Device device);

}  // namespace narrowbit
