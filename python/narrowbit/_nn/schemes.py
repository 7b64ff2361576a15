"""The one description of a quantized weight, and the table of named schemes."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch

from narrowbit.ops._arguments import BLOCK_SIZE, CODE_DTYPES, ceil_div, choice
from narrowbit.ops._matmul import Activations

Granularity = Literal["tensor", "channel", "block"]


@dataclass(frozen=True)
class Scheme:
    """A weight's element format, what shares one scale, and what happens to the layer's input."""

    name: str
    dtype: torch.dtype
    granularity: Granularity
    activations: Activations

    def __post_init__(self) -> None:
        choice("Scheme", "dtype", self.dtype, CODE_DTYPES)
        choice("Scheme", "granularity", self.granularity, get_args(Granularity))
        choice("Scheme", "activations", self.activations, get_args(Activations))

    @property
    def max_code(self) -> float:
        return 127.0 if self.dtype == torch.int8 else torch.finfo(self.dtype).max

    def scale_shape(self, out_features: int, in_features: int) -> tuple[int, ...]:
        if self.granularity == "block":
            return ceil_div(out_features, BLOCK_SIZE), ceil_div(in_features, BLOCK_SIZE)
        return (out_features, 1) if self.granularity == "channel" else (1,)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("int8", torch.int8, "channel", "token"),
        Scheme("fp8", torch.float8_e4m3fn, "channel", "token"),
        Scheme("int8-static", torch.int8, "channel", "static"),
        Scheme("fp8-static", torch.float8_e4m3fn, "channel", "static"),
        Scheme("fp8-block", torch.float8_e4m3fn, "block", "group"),
        Scheme("int8-weight", torch.int8, "channel", "float"),
        Scheme("fp8-weight", torch.float8_e4m3fn, "channel", "float"),
    )
}


def get_scheme(scheme: str | Scheme) -> Scheme:
    """Looks a name up in `SCHEMES`. A `Scheme` is returned as it is."""
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"`scheme` is {scheme!r}, but needs to be one of {', '.join(SCHEMES)}")
    return SCHEMES[scheme]
