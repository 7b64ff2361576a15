"""Quantizes a whole model: choose the layers, calibrate, convert, swap."""

from narrowbit._quantize.assignment import plan_candidates, takes
from narrowbit._quantize.convert import log_report, quantize_with_report
from narrowbit._quantize.plan import CalibrationRecord, Plan, Rule
from narrowbit._quantize.report import Report

__all__ = [
    "CalibrationRecord",
    "Plan",
    "Report",
    "Rule",
    "log_report",
    "plan_candidates",
    "quantize_with_report",
    "takes",
]
