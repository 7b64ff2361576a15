"""What a config says about a layer, in words that are no single format's."""

from dataclasses import dataclass
from typing import Literal

import torch

from narrowbit._nn.schemes import Activations, Scheme
from narrowbit.ops._arguments import BLOCK_SIZE, ceil_div

Element = Literal["int8", "fp8", "int4", "mxfp4", "nvfp4"]
# The rows and the columns of a weight that share a scale, where 0 stands for all.
Span = tuple[int, int]
TENSOR: Span = (0, 0)
CHANNEL: Span = (1, 0)
BLOCK: Span = (BLOCK_SIZE, BLOCK_SIZE)

CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


@dataclass(frozen=True)
class Inputs:
    element: str
    activations: Activations
    symmetric: bool = True


@dataclass(frozen=True)
class Weights:
    element: Element
    span: Span
    symmetric: bool = True

    def grid(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns of the scales of a weight of this shape."""
        rows, columns = (
            ceil_div(size, span) if span else 1 for size, span in zip(shape, self.span, strict=True)
        )
        return rows, columns

    def takes(self, inputs: Inputs) -> bool:
        """Whether a kernel multiplies such weights by such codes."""
        if inputs.element != self.element or self.element not in CODE_DTYPES:
            return False
        if self.element == "fp8":
            return inputs.symmetric and self.span in (TENSOR, CHANNEL, BLOCK)
        return inputs.activations != "group" and self.span in (TENSOR, CHANNEL)


def is_writable(scheme: Scheme) -> bool:
    """Whether `specs_of` takes it."""
    return scheme.packing in (None, "int4")


def specs_of(scheme: Scheme) -> tuple[Weights, Inputs | None]:
    assert is_writable(scheme)
    element: Element = "int8" if scheme.dtype == torch.int8 else "fp8"
    spans = {"tensor": TENSOR, "channel": CHANNEL, "block": BLOCK, "group": (1, scheme.group_size)}
    weights = Weights(
        "int4" if scheme.packing else element, spans[scheme.granularity], scheme.symmetric
    )
    if scheme.activations == "float":
        return weights, None
    return weights, Inputs(element, scheme.activations, scheme.symmetric_inputs)
