"""A gate's findings as a terminal table, Markdown, JSON, JUnit XML or a web page."""

from narrowbit._quality.reports.report import Report, check_report_path, print_report

__all__ = ["Report", "check_report_path", "print_report"]
