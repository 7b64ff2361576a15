"""Random calls of every public operation, each with the check of its result.

A new operation needs a function here under `@cases_of`. That puts it through random layouts with
guard bytes, offsets past 2^31, threads, streams, CUDA graphs and compilation.
"""

from op_cases import attention, decoding, four_bit, fused, products, quantizers, statistics
from op_cases.case import OPERATIONS, draw_case, failures_gathered

__all__ = [
    "OPERATIONS",
    "attention",
    "decoding",
    "draw_case",
    "failures_gathered",
    "four_bit",
    "fused",
    "products",
    "quantizers",
    "statistics",
]
