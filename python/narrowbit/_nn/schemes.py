"""The one description of a quantized weight, and the table of named schemes."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from narrowbit.ops._arguments import CODE_DTYPES, choice
from narrowbit.ops._four_bit import BLOCK_SIZES, FourBitFormat
from narrowbit.ops._matmul import Activations

Granularity = Literal["tensor", "channel", "block", "group"]

GROUP_SIZES = BLOCK_SIZES  # among schemes, "block" is the 128x128 one of fp8
_PACKED_DTYPES = {"nf4": torch.uint8, "fp4": torch.uint8, "int4": torch.int32}


@dataclass(frozen=True)
class Scheme:
    """A weight's element format, what shares one scale, and what happens to the layer's input."""

    name: str
    dtype: torch.dtype  # of the tensor that holds the codes
    granularity: Granularity
    activations: Activations
    packing: FourBitFormat | None = None  # for 4-bit codes, several of which share an element
    group_size: int = 0  # how many consecutive weights share a scale; int4's groups divide a row
    nested: bool = False  # whether the scales are quantized too
    symmetric: bool = True  # otherwise each group has a zero point

    def __post_init__(self) -> None:
        choice("Scheme", "packing", self.packing, (None, *get_args(FourBitFormat)))
        choices: dict[str, tuple[object, ...]] = {
            "dtype": CODE_DTYPES,
            "granularity": ("tensor", "channel", "block"),
            "activations": get_args(Activations),
            "group_size": (0,),
            "nested": (False,),
            "symmetric": (True,),
        }
        if self.packing is not None:
            choices |= {
                "dtype": (_PACKED_DTYPES[self.packing],),
                "granularity": ("group",),
                "activations": ("float",),
                "group_size": GROUP_SIZES,
                "symmetric" if self.packing == "int4" else "nested": (False, True),
            }
        for field, allowed in choices.items():
            choice("Scheme", field, getattr(self, field), allowed)

    @property
    def max_code(self) -> float:
        """The largest code of an 8-bit scheme."""
        return 127.0 if self.dtype == torch.int8 else torch.finfo(self.dtype).max

    def fitted(self, in_features: int) -> "Scheme | None":
        """This scheme, with smaller groups if rows this long need them. None if none will do."""
        if self.packing != "int4" or in_features % self.group_size == 0:
            return self
        sizes = [size for size in GROUP_SIZES if in_features % size == 0]
        return four_bit_scheme("int4", max(sizes), symmetric=self.symmetric) if sizes else None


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
        Scheme("nf4", torch.uint8, "group", "float", "nf4", 64, nested=True),
        Scheme("fp4", torch.uint8, "group", "float", "fp4", 64, nested=True),
        Scheme("int4", torch.int32, "group", "float", "int4", 128),
    )
}


def get_scheme(scheme: str | Scheme) -> Scheme:
    """Looks a name up in `SCHEMES`. A `Scheme` is returned as it is."""
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"`scheme` is {scheme!r}, but needs to be one of {', '.join(SCHEMES)}")
    return SCHEMES[scheme]


def four_bit_scheme(
    packing: FourBitFormat, group_size: int, *, nested: bool = False, symmetric: bool = True
) -> Scheme:
    """A variant of the scheme named `packing`, whose name says how it differs."""
    named = SCHEMES[packing]
    differences = {
        f"{'groups' if packing == 'int4' else 'blocks'} of {group_size}": (
            group_size != named.group_size
        ),
        "fp32 scales": nested != named.nested,
        "zero points": symmetric != named.symmetric,
    }
    details = ", ".join(text for text, differs in differences.items() if differs)
    name = f"{packing} ({details})" if details else packing
    return replace(named, name=name, group_size=group_size, nested=nested, symmetric=symmetric)
