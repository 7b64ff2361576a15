// Facts about a GPU, and the host-side manners that every launch needs.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "cuda/hardware.hpp"

namespace narrowbit::cuda {

// Throws std::runtime_error that says what was being done.
void check(cudaError_t status, const char* action);

// Throws for a device that is absent or older than sm_80.
Hardware hardware(int device);

// Driver functions are looked up at run time, so the library loads where there is no driver.
void* driver_function(const char* name);

// Makes `device` current, and afterwards puts the caller's context back.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace narrowbit::cuda
