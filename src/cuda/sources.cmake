target_sources(narrowbit PRIVATE src/cuda/no_cuda.cpp)
