// Finds the instruction set to use.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cpu/kernels/table.hpp"
#include "narrowbit/runtime.hpp"

#ifdef NARROWBIT_X86_KERNELS
#include <cpuid.h>
#endif

namespace narrowbit {
namespace {

CpuIsa detect_isa() {
#ifdef NARROWBIT_X86_KERNELS
  // Older Clang has no name for F16C in __builtin_cpu_supports.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  // These also check that the operating system saves the wide registers.
  __builtin_cpu_init();
  if (has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vnni");
    return has_avx512 ? CpuIsa::Avx512 : CpuIsa::Avx2;
  }
#endif
  return CpuIsa::Portable;
}

CpuIsa parse_isa(std::string_view name, const char* source) {
  for (const CpuIsa isa : {CpuIsa::Portable, CpuIsa::Avx2, CpuIsa::Avx512}) {
    if (name == to_string(isa)) return isa;
  }
  throw std::invalid_argument(std::string(source) + " is '" + std::string(name) +
                              "', but needs to be portable, avx2 or avx512");
}

CpuIsa environment_limit() {
  constexpr const char* kVariable = "NARROWBIT_CPU_ISA";
  const char* name = std::getenv(kVariable);
  return name == nullptr || *name == '\0' ? CpuIsa::Avx512 : parse_isa(name, kVariable);
}

constexpr int kNoLimit = -1;
std::atomic<int> requested_limit = kNoLimit;

}  // namespace

std::string to_string(CpuIsa isa) {
  if (isa == CpuIsa::Avx512) return "avx512";
  return isa == CpuIsa::Avx2 ? "avx2" : "portable";
}

CpuIsa parse_cpu_isa(std::string_view name) { return parse_isa(name, "the CPU instruction set"); }

CpuIsa best_cpu_isa() {
  static const CpuIsa best = detect_isa();
  return best;
}

// A call of limit_cpu_isa replaces the environment's limit.
CpuIsa active_cpu_isa() {
  const int requested = requested_limit.load(std::memory_order_relaxed);
  if (requested != kNoLimit) return std::min(best_cpu_isa(), static_cast<CpuIsa>(requested));
  static const CpuIsa from_environment = std::min(best_cpu_isa(), environment_limit());
  return from_environment;
}

void limit_cpu_isa(CpuIsa limit) {
  requested_limit.store(static_cast<int>(limit), std::memory_order_relaxed);
}

bool cpu::has_bfloat16_dot() {
#ifdef NARROWBIT_X86_KERNELS
  return best_cpu_isa() == CpuIsa::Avx512 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

const cpu::Kernels& cpu::active_kernels() {
  [[maybe_unused]] const CpuIsa isa = active_cpu_isa();
#ifdef NARROWBIT_X86_KERNELS
  if (isa == CpuIsa::Avx512) return kAvx512Kernels;
  if (isa == CpuIsa::Avx2) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

}  // namespace narrowbit
