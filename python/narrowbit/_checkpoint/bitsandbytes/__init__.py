"""bitsandbytes' 4-bit format, which transformers and vLLM read."""

from narrowbit._checkpoint.bitsandbytes.config import METHOD, read, write
from narrowbit._checkpoint.bitsandbytes.tensors import to_files, to_layer

__all__ = ["METHOD", "read", "to_files", "to_layer", "write"]
