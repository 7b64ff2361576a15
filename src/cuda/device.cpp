#include "cuda/device.hpp"

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/backend.hpp"
#include "narrowbit/runtime.hpp"

namespace narrowbit {
namespace {

struct Gpu {
  int multiprocessors = 0;
  int compute_capability = 0;
  int shared_bytes = 0;
};

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  cuda::check(cudaDeviceGetAttribute(&value, which, device), "reading a GPU's properties");
  return value;
}

const std::vector<Gpu>& gpus() {
  static const std::vector<Gpu> found = [] {
    int count = 0;
    cuda::check(cudaGetDeviceCount(&count), "looking for GPUs");
    std::vector<Gpu> list(count);
    for (int device = 0; device < count; ++device) {
      list[device] = {attribute(cudaDevAttrMultiProcessorCount, device),
                      10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                          attribute(cudaDevAttrComputeCapabilityMinor, device),
                      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
    }
    return list;
  }();
  return found;
}

std::atomic<int> sm80_override = -1;  // until force_sm80_path is called, the environment decides

bool environment_forces_sm80() {
  const char* text = std::getenv("NARROWBIT_CUDA_PATH");
  const std::string_view path = text == nullptr ? "" : text;
  if (!path.empty() && path != "sm80") {
    throw std::invalid_argument("NARROWBIT_CUDA_PATH is '" + std::string(path) +
                                "', but needs to be sm80 or unset");
  }
  return !path.empty();
}

bool uses_hopper_path(const Gpu& gpu) {
  static const bool forced_by_environment = environment_forces_sm80();
  const int forced = sm80_override.load(std::memory_order_relaxed);
  return gpu.compute_capability == 90 && !(forced < 0 ? forced_by_environment : forced != 0);
}

constexpr int kOldestCapability = 80;

}  // namespace

void force_sm80_path(bool forced) { sm80_override = forced ? 1 : 0; }

CudaInfo cuda_info() {
  CudaInfo info;
  info.built = true;
  info.toolkit_version = CUDART_VERSION;
  if (cudaDriverGetVersion(&info.driver_version) != cudaSuccess || info.driver_version == 0) {
    info.problem = "no NVIDIA driver was found";
    return info;
  }
  try {
    for (const Gpu& gpu : gpus()) {
      cudaDeviceProp properties{};
      cuda::check(cudaGetDeviceProperties(&properties, static_cast<int>(info.devices.size())),
                  "reading a GPU's name");
      const char* path = uses_hopper_path(gpu) ? "sm90" : "sm80";
      info.devices.push_back({properties.name, gpu.compute_capability,
                              gpu.compute_capability < kOldestCapability ? "unsupported" : path});
    }
  } catch (const std::runtime_error& error) {
    info.problem = error.what();
  }
  return info;
}

namespace cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // reported here, so not again by a later call
  throw std::runtime_error(std::string("CUDA failed while ") + action + ": " +
                           cudaGetErrorString(status));
}

Hardware hardware(int device) {
  if (device < 0 || static_cast<std::size_t>(device) >= gpus().size()) {
    throw std::invalid_argument("cuda:" + std::to_string(device) + " does not exist; there are " +
                                std::to_string(gpus().size()) + " GPUs");
  }
  const Gpu& gpu = gpus()[device];
  if (gpu.compute_capability < kOldestCapability) {
    throw std::runtime_error("cuda:" + std::to_string(device) + " is sm_" +
                             std::to_string(gpu.compute_capability) +
                             ", but narrowbit needs sm_80 or newer");
  }
  return {gpu.multiprocessors, uses_hopper_path(gpu), gpu.shared_bytes};
}

bool has_fp8_matmul(int device) { return hardware(device).hopper; }

void* driver_function(const char* name) {
  constexpr unsigned kInterfaceVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion, cudaEnableDefault,
                                         nullptr),
        "looking up a driver function");
  if (function == nullptr) throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name);
  return function;
}

namespace {

struct ContextFunctions {
  decltype(&cuCtxGetCurrent) get =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  decltype(&cuCtxSetCurrent) set =
      reinterpret_cast<decltype(&cuCtxSetCurrent)>(driver_function("cuCtxSetCurrent"));
};

const ContextFunctions& context_functions() {
  static const ContextFunctions functions;
  return functions;
}

}  // namespace

// Going back by context, not by device number, creates no context on a GPU that had none.
DeviceScope::DeviceScope(int device) {
  context_functions().get(&previous_);
  int current = -1;
  if (previous_ != nullptr) check(cudaGetDevice(&current), "reading the current device");
  if (current == device) return;
  check(cudaSetDevice(device), "selecting the tensors' device");
  // A thread with no context counts as being on device 0, and any CUDA call would bind that one.
  switched_ = previous_ != nullptr || device != 0;
}

DeviceScope::~DeviceScope() {
  if (switched_) context_functions().set(previous_);
}

}  // namespace cuda
}  // namespace narrowbit
