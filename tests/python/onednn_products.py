"""Sends the float models' fp32 products to PyTorch's oneDNN, for tests that spend minutes in them.

PyTorch's default, MKL, leaves AVX-512 unused on AMD processors and then takes twice as long.
"""

import contextlib
import warnings

import torch


def _suits(*tensors):
    return all(one.dtype == torch.float32 and one.numel() for one in tensors)


def _linear(x, weight, bias):
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# The forms with `out` are other operators, so they still reach the usual kernels.
def _mm(a, b):
    return _linear(a, b.T, None) if _suits(a, b) else torch.mm(a, b, out=a.new_empty(0))


def _addmm(bias, a, b, **factors):
    if _suits(bias, a, b) and bias.shape == b.shape[1:] and bias.is_contiguous() and not factors:
        return _linear(a, b.T, bias)
    return torch.addmm(bias, a, b, **factors, out=a.new_empty(0))


@contextlib.contextmanager
def onednn_products():
    with torch.library._scoped_library("aten", "IMPL") as library:
        if torch.backends.mkldnn.is_available():
            with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
                library.impl("mm", _mm, "CPU")
                library.impl("addmm", _addmm, "CPU")
        yield
