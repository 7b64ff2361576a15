"""Other libraries' signatures, on narrowbit's kernels."""

from narrowbit.compat import aiter

__all__ = ["aiter"]
