"""bitsandbytes' 4-bit format, which transformers and vLLM read."""

from narrowbit._checkpoint.bitsandbytes.config import METHOD, read, write
from narrowbit._checkpoint.bitsandbytes.tensors import coding

__all__ = ["METHOD", "coding", "read", "write"]
