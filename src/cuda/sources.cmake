# Kernel choice is plain C++, so every build has it and can test it.
target_sources(narrowbit PRIVATE
  src/cuda/attention/plan.cpp
  src/cuda/matmul/four_bit_choice.cpp
  src/cuda/matmul/plan.cpp
  src/cuda/matmul/tile_choice.cpp
  src/cuda/quantize/row_choice.cpp)

if(NOT NARROWBIT_HAS_CUDA)
  target_sources(narrowbit PRIVATE src/cuda/no_cuda.cpp)
  return()
endif()

set(portable_kernels
  src/cuda/attention/prepare.cu
  src/cuda/attention/sm80.cu
  src/cuda/attention/survey.cu
  src/cuda/four_bit/dequantize.cu
  src/cuda/four_bit/nesting.cu
  src/cuda/four_bit/quantize.cu
  src/cuda/fused/decode.cu
  src/cuda/fused/rotation.cu
  src/cuda/fused/tokens.cu
  src/cuda/heads/channels.cu
  src/cuda/heads/token_groups.cu
  src/cuda/logits.cu
  src/cuda/matmul/four_bit_general.cu
  src/cuda/matmul/four_bit_sliced.cu
  src/cuda/matmul/grouped.cu
  src/cuda/matmul/sm80.cu
  src/cuda/quantize/blocks.cu
  src/cuda/quantize/rows.cu
  src/cuda/statistics.cu)
set(hopper_kernels
  src/cuda/attention/sm90.cu
  src/cuda/matmul/sm90_four_bit.cu
  src/cuda/matmul/sm90_persistent.cu
  src/cuda/matmul/sm90_split.cu)
target_sources(narrowbit PRIVATE ${portable_kernels} ${hopper_kernels}
  src/cuda/attention/dispatch.cpp
  src/cuda/device.cpp
  src/cuda/matmul/dispatch.cpp
  src/cuda/matmul/tensor_map.cpp)

# sm_80 code serves all of Ampere and Ada, and its PTX every later GPU but Hopper.
set(hopper_code -gencode=arch=compute_90a,code=sm_90a)
set(portable_code ${hopper_code} -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)
set_source_files_properties(${portable_kernels} PROPERTIES COMPILE_OPTIONS "${portable_code}")
set_source_files_properties(${hopper_kernels} PROPERTIES COMPILE_OPTIONS "${hopper_code}")
# Their sums nearly fill the registers, and a spill costs a tenth of their speed.
set_property(SOURCE src/cuda/matmul/sm90_persistent.cu src/cuda/matmul/sm90_split.cu
  APPEND PROPERTY COMPILE_OPTIONS -Xptxas=--warn-on-local-memory-usage)
target_compile_options(narrowbit PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-Xfatbin=-compress-all;-Xcompiler=-ffp-contract=off>")

# The runtime is static and the driver is looked up when first needed, so neither must be present.
set_target_properties(narrowbit PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_link_libraries(narrowbit PRIVATE CUDA::cudart_static)
