"""Tensor-level operations on CPU and CUDA. docs/operations.md states their arithmetic."""

from narrowbit.ops._four_bit import FourBitTensor, dequantize_4bit, quantize_4bit, table_4bit
from narrowbit.ops._four_bit_linear import linear_4bit, linear_4bit_kernel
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
from narrowbit.ops._statistics import column_amax, row_sums, squared_error

__all__ = [
    "FourBitTensor",
    "column_amax",
    "dequantize",
    "dequantize_4bit",
    "linear",
    "linear_4bit",
    "linear_4bit_kernel",
    "linear_kernel",
    "quantize_4bit",
    "quantize_per_group",
    "quantize_per_token",
    "quantize_per_token_asymmetric",
    "quantize_static",
    "quantize_topk",
    "quantize_weight",
    "row_sums",
    "scaled_matmul",
    "squared_error",
    "table_4bit",
]
