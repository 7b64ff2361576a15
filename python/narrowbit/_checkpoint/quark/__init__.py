"""AMD Quark's format, which transformers with amd-quark and vLLM read."""

from narrowbit._checkpoint.quark.reader import read
from narrowbit._checkpoint.quark.writer import METHOD, coding, holds, write

__all__ = ["METHOD", "coding", "holds", "read", "write"]
