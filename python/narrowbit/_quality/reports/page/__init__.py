"""The report as one web page, which runs no script and loads nothing."""

from narrowbit._quality.reports.page.document import render

__all__ = ["render"]
