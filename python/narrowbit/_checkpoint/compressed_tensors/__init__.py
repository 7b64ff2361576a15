"""The compressed-tensors format, which transformers and vLLM read."""

from narrowbit._checkpoint.compressed_tensors.reader import read
from narrowbit._checkpoint.compressed_tensors.spelling import METHOD
from narrowbit._checkpoint.compressed_tensors.writer import coding, is_packed, write

__all__ = ["METHOD", "coding", "is_packed", "read", "write"]
