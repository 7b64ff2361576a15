"""Gives freed memory back to the system."""

import ctypes
import sys


def release_freed_memory() -> None:
    """glibc keeps the gaps that temporaries leave between layers, which can double a model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
