"""Quantizes a whole model: choose the layers, calibrate, convert, swap."""

from narrowbit._quantize.convert import log_report, quantize_with_report
from narrowbit._quantize.report import Report

__all__ = ["Report", "log_report", "quantize_with_report"]
