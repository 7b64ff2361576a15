"""Tensor-level operations on CPU and CUDA. docs/operations.md states their arithmetic."""

from narrowbit.ops._attention import attention, attention_kernel, packed_attention
from narrowbit.ops._decoding import decode_attention, rotate_heads
from narrowbit.ops._four_bit import FourBitTensor, dequantize_4bit, quantize_4bit, table_4bit
from narrowbit.ops._four_bit_linear import linear_4bit, linear_4bit_kernel
from narrowbit.ops._fused import Tokens, activate, add_gated, gated_matmul, normalize
from narrowbit.ops._grouped_matmul import grouped_matmul, grouped_matmul_kernel
from narrowbit.ops._head_quantization import quantize_channels, quantize_token_groups, subtract_mean
from narrowbit.ops._matmul import linear, linear_kernel, scaled_matmul
from narrowbit.ops._quantize import (
    dequantize,
    quantize_per_group,
    quantize_per_token,
    quantize_per_token_asymmetric,
    quantize_static,
    quantize_topk,
    quantize_weight,
)
from narrowbit.ops._statistics import (
    LogitComparison,
    column_amax,
    compare_logits,
    row_sums,
    squared_error,
)

__all__ = [
    "FourBitTensor",
    "LogitComparison",
    "Tokens",
    "activate",
    "add_gated",
    "attention",
    "attention_kernel",
    "column_amax",
    "compare_logits",
    "decode_attention",
    "dequantize",
    "dequantize_4bit",
    "gated_matmul",
    "grouped_matmul",
    "grouped_matmul_kernel",
    "linear",
    "linear_4bit",
    "linear_4bit_kernel",
    "linear_kernel",
    "normalize",
    "packed_attention",
    "quantize_4bit",
    "quantize_channels",
    "quantize_per_group",
    "quantize_per_token",
    "quantize_per_token_asymmetric",
    "quantize_static",
    "quantize_token_groups",
    "quantize_topk",
    "quantize_weight",
    "rotate_heads",
    "row_sums",
    "scaled_matmul",
    "squared_error",
    "subtract_mean",
    "table_4bit",
]
