"""Other libraries' signatures, on narrowbit's kernels."""

from narrowbit.compat import aiter, axolotl, bitsandbytes, sageattention

__all__ = ["aiter", "axolotl", "bitsandbytes", "sageattention"]
