target_sources(narrowbit PRIVATE
  src/cpu/attention/attention.cpp
  src/cpu/attention/key_tiles.cpp
  src/cpu/attention/query_block.cpp
  src/cpu/block_quantization.cpp
  src/cpu/four_bit.cpp
  src/cpu/fused/decode.cpp
  src/cpu/fused/rotation.cpp
  src/cpu/fused/row.cpp
  src/cpu/fused/tokens.cpp
  src/cpu/head_quantization.cpp
  src/cpu/isa.cpp
  src/cpu/logits.cpp
  src/cpu/matmul/choice.cpp
  src/cpu/matmul/epilogue.cpp
  src/cpu/matmul/grouped.cpp
  src/cpu/matmul/panels.cpp
  src/cpu/matmul/streamed.cpp
  src/cpu/matmul/tiled.cpp
  src/cpu/parallel.cpp
  src/cpu/rounding.cpp
  src/cpu/row_quantization.cpp
  src/cpu/simd/portable.cpp
  src/cpu/statistics.cpp
  src/cpu/strided.cpp
  src/cpu/token_buffer.cpp)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(narrowbit PRIVATE OpenMP::OpenMP_CXX)
endif()

# Only these two files may hold instructions that the processor could lack.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(narrowbit PRIVATE src/cpu/simd/avx2.cpp src/cpu/simd/avx512.cpp)
  set_source_files_properties(src/cpu/isa.cpp PROPERTIES COMPILE_DEFINITIONS NARROWBIT_X86_KERNELS)
  set_source_files_properties(src/cpu/simd/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(src/cpu/simd/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512vl;-mavx512dq;-mavx512vnni;-mfma;-mf16c")
endif()
