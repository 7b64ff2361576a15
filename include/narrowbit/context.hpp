// What a caller lends to an operation.
#pragma once

#include <cstddef>

namespace narrowbit {

// Operations allocate no device memory, never synchronise and leave the current device as it was,
// so they can be captured in a CUDA graph. A bad argument throws std::invalid_argument before
// anything is written; a CUDA failure throws std::runtime_error.
struct Context {
  void* stream = nullptr;     // a cudaStream_t of the tensors' device; unused on a CPU
  void* workspace = nullptr;  // on the tensors' device; see each `*_workspace_bytes`
  std::size_t workspace_bytes = 0;
};

}  // namespace narrowbit
