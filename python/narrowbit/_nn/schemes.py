"""The one description of a quantized weight, and the table of named schemes."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch

from narrowbit.ops._arguments import CODE_DTYPES, choice
from narrowbit.ops._four_bit import BLOCK_SIZES, FourBitFormat

Granularity = Literal["tensor", "channel", "block", "group"]
# As in `ops.linear`, and "tensor" for one scale that is found anew for each whole input.
Activations = Literal["float", "token", "static", "group", "tensor"]

GROUP_SIZES = BLOCK_SIZES  # among schemes, "block" is the 128x128 one of fp8
EIGHT_BIT_GROUP_SIZES = (16, *GROUP_SIZES)
_E2M1_GROUP_SIZES: dict[FourBitFormat, int] = {"mxfp4": 32, "nvfp4": 16}


@dataclass(frozen=True)
class Scheme:
    """A weight's element format, what shares one scale, and what happens to the layer's input."""

    name: str
    dtype: torch.dtype  # of the tensor that holds the codes
    granularity: Granularity
    activations: Activations
    packing: FourBitFormat | None = None  # for 4-bit codes, several of which share an element
    group_size: int = (
        0  # how many consecutive weights share a scale; only NF4's and FP4's span rows
    )
    nested: bool = False  # whether the scales are quantized too
    symmetric: bool = True  # otherwise each scale has a zero point
    symmetric_inputs: bool = True  # otherwise each of the input's scales has one
    reordered: bool = False  # whether the columns are stored sorted by group

    def __post_init__(self) -> None:
        choice("Scheme", "packing", self.packing, (None, *get_args(FourBitFormat)))
        for field, allowed in self._choices().items():
            choice("Scheme", field, getattr(self, field), allowed)

    def _choices(self) -> dict[str, tuple[object, ...]]:
        either = (False, True)
        choices: dict[str, tuple[object, ...]] = {
            "dtype": CODE_DTYPES,
            "granularity": get_args(Granularity),
            "activations": get_args(Activations),
            "group_size": (0,),
            "nested": (False,),
            "symmetric": (True,),
            "symmetric_inputs": (True,),
            "reordered": (False,),
        }
        if self.granularity == "group":
            choices |= {"activations": ("float",), "group_size": EIGHT_BIT_GROUP_SIZES}
        if self.packing is not None:
            choices |= {
                "dtype": (torch.int32 if self.packing == "int4" else torch.uint8,),
                "granularity": ("group",),
                "group_size": GROUP_SIZES,
            }
            if self.packing in _E2M1_GROUP_SIZES:
                choices["group_size"] = (_E2M1_GROUP_SIZES[self.packing],)
            else:
                free = ("symmetric", "reordered") if self.packing == "int4" else ("nested",)
                choices |= dict.fromkeys(free, either)
        elif self.dtype == torch.int8 and self.granularity != "block":
            choices["symmetric"] = either
            if self.activations not in ("float", "group"):
                choices["symmetric_inputs"] = either
        return choices

    @property
    def max_code(self) -> float:
        """The largest code of an 8-bit scheme."""
        return 127.0 if self.dtype == torch.int8 else torch.finfo(self.dtype).max

    def fitted(self, in_features: int) -> "Scheme | None":
        """This scheme, with smaller groups if rows this long need them. None if none will do."""
        if self.packing in ("nf4", "fp4") or in_features % (self.group_size or 1) == 0:
            return self
        sizes = [size for size in GROUP_SIZES if in_features % size == 0]
        return _named(replace(self, group_size=max(sizes))) if sizes else None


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

# narrowbit runs these, but does not quantize to them.
E2M1_SCHEMES: dict[str, Scheme] = {
    packing: Scheme(packing, torch.uint8, "group", "float", packing, size)
    for packing, size in _E2M1_GROUP_SIZES.items()
}


def get_scheme(scheme: str | Scheme) -> Scheme:
    """Looks a name up in `SCHEMES`. A `Scheme` is returned as it is."""
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"`scheme` is {scheme!r}, but needs to be one of {', '.join(SCHEMES)}")
    return SCHEMES[scheme]


def four_bit_scheme(packing: FourBitFormat, group_size: int, **fields: bool) -> Scheme:
    """A variant of the scheme named `packing`, whose name says how it differs."""
    changes: dict[str, Any] = {"group_size": group_size, "nested": False, **fields}
    return _named(replace(SCHEMES[packing], **changes))


def eight_bit_scheme(
    dtype: torch.dtype, granularity: Granularity, activations: Activations, **fields: Any
) -> Scheme:
    """A scheme that is named after the nearest in `SCHEMES`, and says how it differs."""
    return _named(Scheme("", dtype, granularity, activations, **fields))


def _named(scheme: Scheme) -> Scheme:
    family = "int8" if scheme.dtype == torch.int8 else "fp8"
    suffix = {"static": "-static", "float": "-weight", "group": "-block"}.get(
        scheme.activations, ""
    )
    nearest = SCHEMES[scheme.packing or family + suffix]
    groups = "blocks" if scheme.packing in ("nf4", "fp4") else "groups"
    differences = {
        f"per {scheme.granularity}": scheme.granularity not in (nearest.granularity, "group"),
        f"{groups} of {scheme.group_size}": scheme.group_size != nearest.group_size,
        "fp32 scales": scheme.nested != nearest.nested,
        "zero points": not scheme.symmetric,
        "reordered": scheme.reordered,
        "inputs per tensor": scheme.activations == "tensor",
        "input zero points": not scheme.symmetric_inputs,
    }
    details = ", ".join(text for text, differs in differences.items() if differs)
    return replace(scheme, name=f"{nearest.name} ({details})" if details else nearest.name)
