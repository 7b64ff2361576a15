// From a float dtype to its format's type, beside dispatch_float.
#pragma once

#include "formats/floats.hpp"

namespace narrowbit::cuda {

template <class Body>
void dispatch_half(DType dtype, Body body) {
  dtype == DType::Float16 ? body(Float16{}) : body(BFloat16{});
}

// Within a kernel.
template <class Body>
__device__ void with_format(DType dtype, Body body) {
  if (dtype == DType::BFloat16) return body(BFloat16{});
  dtype == DType::Float16 ? body(Float16{}) : body(Float32{});
}

}  // namespace narrowbit::cuda
