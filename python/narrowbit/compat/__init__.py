"""Other libraries' signatures, on narrowbit's kernels."""

from narrowbit.compat import aiter, axolotl, bitsandbytes

__all__ = ["aiter", "axolotl", "bitsandbytes"]
