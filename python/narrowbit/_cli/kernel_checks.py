"""Runs each family of kernels once, against PyTorch's result on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from narrowbit import ops
from narrowbit.ops._four_bit import FourBitFormat


class _Trial(NamedTuple):
    kernel: str
    result: Tensor
    expected: Tensor


def check_kernels(device: str) -> Iterator[str]:
    """Yields a line for each family that passes, and raises at the first that does not."""
    for family, (run, tolerance) in _FAMILIES.items():
        kernel, result, expected = run(device)
        error = float((result.cpu().double() - expected).norm() / expected.norm())
        if not error <= tolerance:
            raise RuntimeError(f"{family} gives a wrong result on {device}, with {kernel}")
        yield f"{family} passed, with {kernel}"


def _gaussian(*shape: int) -> Tensor:
    """In bf16, which the fastest kernels need."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def _int8(device: str) -> _Trial:
    """On integers whose scales are 1, so that the result is known exactly."""
    weight = (torch.arange(64 * 256).reshape(64, 256) * 37 % 255 - 127).float()
    weight[:, 0] = 127
    operands = weight[:8].to(device), *ops.quantize_weight(weight.to(device))
    expected = weight[:8].double() @ weight.double().T
    return _Trial(ops.linear_kernel(*operands), ops.linear(*operands), expected)


def _fp8(device: str) -> _Trial:
    tokens, weight = _gaussian(16 + 256, 256).split((16, 256))
    operands = tokens.to(device), *ops.quantize_weight(weight.to(device), torch.float8_e4m3fn)
    expected = tokens.double() @ weight.double().T
    return _Trial(ops.linear_kernel(*operands), ops.linear(*operands), expected)


def _four_bit(format: FourBitFormat, device: str) -> _Trial:
    tokens, weight = _gaussian(16 + 256, 256).split((16, 256))
    operands = tokens.to(device), ops.quantize_4bit(weight.to(device), format)
    expected = tokens.double() @ weight.double().T
    return _Trial(ops.linear_4bit_kernel(*operands), ops.linear_4bit(*operands), expected)


def _attention(device: str) -> _Trial:
    heads = _gaussian(3, 1, 2, 256, 64)
    query, key, value = heads.to(device)
    expected = scaled_dot_product_attention(*heads.double())
    kernel = ops.attention_kernel(query, key, value)
    return _Trial(kernel, ops.attention(query, key, value), expected)


# Each tolerance is on the relative error, and about 1.5 times what the format's rounding gives.
_FAMILIES: dict[str, tuple[Callable[[str], _Trial], float]] = {
    "int8": (_int8, 0),
    "fp8": (_fp8, 0.06),
    "nf4": (partial(_four_bit, "nf4"), 0.14),
    "int4": (partial(_four_bit, "int4"), 0.16),
    "attention": (_attention, 0.06),
}
