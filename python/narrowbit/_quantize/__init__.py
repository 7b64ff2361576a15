"""Quantizes a whole model: choose the layers, calibrate, convert, swap."""

from narrowbit._quantize.convert import quantize, quantize_with_report
from narrowbit._quantize.report import Report

__all__ = ["Report", "quantize", "quantize_with_report"]
