target_sources(narrowbit PRIVATE
  src/ops/tensor.cpp)
