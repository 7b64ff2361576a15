"""Checks a fused block against the original on a probe input.

The two may differ only in where they round. How far a rounding moves the output depends on the
weights, and on the codes that it flips, so that is measured: the original runs once more, on inputs
that are each one unit in the last place off. docs/optimize.md derives the factors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from narrowbit._optimize.matching import MismatchError, require

_NUDGES = 3
_OUTPUT_ROUNDINGS = 2
# For fp32: enough to flip some codes in a small probe, and what TF32 products keep.
_SMALLEST_NUDGE = 2.0**-10
# A block normalizes its input, so a small one lets the branches stand out from the residual.
STREAM_SCALE = 2.0**-4


class Probes:
    """The same random tensors each time, which leave PyTorch's own generators alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        empty = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        return empty.normal_(std=scale, generator=self._generator)

    def nudged(self, tensor: Tensor, least: float) -> Tensor:
        size = max(torch.finfo(self.dtype).eps, least)
        signs = self.normal(*tensor.shape, dtype=torch.float32).sign_()
        return (tensor * (1 + size * signs)).to(tensor.dtype)


@contextmanager
def probing(name: str) -> Iterator[None]:
    """A block that cannot run the probe is left as it is."""
    try:
        with torch.no_grad():
            yield
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise MismatchError(f"{name} failed: {cause}") from error


def verify(
    original: Callable[..., Any],
    fused: Callable[..., Any],
    *inputs: Tensor,
    name: str = "the probe",
    least_nudge: float = _SMALLEST_NUDGE,
) -> float:
    """Returns the error as a share of the tolerance, or raises `MismatchError`. Waits once.

    Both take `inputs`, of which the first has the block's dtype, and return one or more tensors.
    """
    probes = Probes(inputs[0].device, inputs[0].dtype)
    with probing(name):
        expected = _tensors(original(*inputs))
        nudged = _tensors(original(*(probes.nudged(each, least_nudge) for each in inputs)))
        actual = _tensors(fused(*inputs))
    layouts = [[(each.shape, each.dtype) for each in result] for result in (expected, actual)]
    require(layouts[0] == layouts[1], "it disagrees with the original on its output's type")
    norms = [_norms(*results) for results in zip(expected, nudged, actual, strict=True)]
    worst = 0.0
    for size, noise, distance in torch.stack(norms).tolist():
        tolerance = _NUDGES * noise + _OUTPUT_ROUNDINGS * torch.finfo(probes.dtype).eps * size
        require(math.isfinite(tolerance), f"its output for {name} is not finite")
        require(distance <= tolerance, f"it disagrees with the original on {name}")
        worst = max(worst, distance and distance / tolerance)
    return worst


def _tensors(result: Any) -> Sequence[Tensor]:
    require(isinstance(result, Tensor | tuple | list), "the probe gave no tensor")
    return [result] if isinstance(result, Tensor) else result


def _norms(expected: Tensor, nudged: Tensor, actual: Tensor) -> Tensor:
    rows = torch.stack([expected, nudged, actual]).flatten(1).float()
    rows[1:] -= rows[0]
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms
