target_sources(narrowbit PRIVATE
  src/ops/attention.cpp
  src/ops/checks.cpp
  src/ops/decoding.cpp
  src/ops/four_bit.cpp
  src/ops/fused.cpp
  src/ops/grouped_matmul.cpp
  src/ops/head_quantization.cpp
  src/ops/heads.cpp
  src/ops/matmul.cpp
  src/ops/operands.cpp
  src/ops/overlap.cpp
  src/ops/quantize_blocks.cpp
  src/ops/quantize_rows.cpp
  src/ops/rounding.cpp
  src/ops/statistics.cpp
  src/ops/tensor.cpp
  src/ops/tokens.cpp)
