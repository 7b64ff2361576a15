"""Quantizes a whole model: assign schemes, calibrate, convert, swap."""

from narrowbit._quantize.assignment import plan_candidates, usable_schemes
from narrowbit._quantize.convert import log_report, quantize_with_report
from narrowbit._quantize.report import QuantizationReport

__all__ = [
    "QuantizationReport",
    "log_report",
    "plan_candidates",
    "quantize_with_report",
    "usable_schemes",
]
