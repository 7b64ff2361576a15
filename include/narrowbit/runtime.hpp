// What was built, what hardware was found, and the switches that pick a slower path for testing.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace narrowbit {

std::string_view version();

enum class CpuIsa : std::uint8_t { Portable, Avx2, Avx512 };  // Avx512 includes VNNI

std::string to_string(CpuIsa isa);
CpuIsa parse_cpu_isa(std::string_view name);

// The best instruction set that both this build and this processor have.
CpuIsa best_cpu_isa();
// The one in use: the best, unless NARROWBIT_CPU_ISA or limit_cpu_isa caps it.
CpuIsa active_cpu_isa();
void limit_cpu_isa(CpuIsa limit);
// OpenMP's thread count for the calling thread, or 1 in a build without OpenMP.
int cpu_threads();

struct CudaDeviceInfo {
  std::string name;
  int compute_capability = 0;  // 90 for Hopper
  std::string path;            // "sm90", "sm80" or "unsupported"
};

struct CudaInfo {
  bool built = false;
  int toolkit_version = 0;  // 13000 for 13.0
  int driver_version = 0;   // 0 without a driver
  std::string problem;      // why there is no device, if so
  std::vector<CudaDeviceInfo> devices;
};

CudaInfo cuda_info();
// Makes Hopper run the path of other GPUs, as NARROWBIT_CUDA_PATH=sm80 does.
void force_sm80_path(bool forced);

}  // namespace narrowbit
