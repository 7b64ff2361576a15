"""Fuses a model's blocks: match on structure, merge projections, verify, and watch for changes."""

from narrowbit._optimize.entry import is_optimized, optimize_with_report, unfused
from narrowbit._optimize.report import Report

__all__ = ["Report", "is_optimized", "optimize_with_report", "unfused"]
