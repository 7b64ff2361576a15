"""Converts a float checkpoint one tensor at a time, through a model that holds no data."""

from narrowbit._checkpoint.streaming.stream import Stream
from narrowbit._checkpoint.streaming.tensors import StreamOptions

__all__ = ["Stream", "StreamOptions"]
