"""Converts a float checkpoint one tensor at a time, through a model that holds no data."""

from narrowbit._checkpoint.streaming.stream import Stream

__all__ = ["Stream"]
