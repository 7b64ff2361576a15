// What kernel choice needs to know of a GPU. Plain C++, so that choices are testable without one.
#pragma once

namespace narrowbit::cuda {

struct Hardware {
  int multiprocessors = 0;
  bool hopper = false;   // false on every other GPU, and when the sm_80 path is forced
  int shared_bytes = 0;  // the most that a block may have
};

}  // namespace narrowbit::cuda
