"""What the formats share: a vocabulary for quantized tensors, and the way from it to a layer."""

from narrowbit._checkpoint.coding.assembly import Parts, assemble, grid_shapes, zero_bias
from narrowbit._checkpoint.coding.e2m1 import e2m1_coding
from narrowbit._checkpoint.coding.parts import Coding, Part, find_part
from narrowbit._checkpoint.coding.reading import Reading, Unapplied
from narrowbit._checkpoint.coding.specs import (
    CHANNEL,
    TENSOR,
    Inputs,
    Weights,
    is_writable,
    specs_of,
)

__all__ = [
    "CHANNEL",
    "TENSOR",
    "Coding",
    "Inputs",
    "Part",
    "Parts",
    "Reading",
    "Unapplied",
    "Weights",
    "assemble",
    "e2m1_coding",
    "find_part",
    "grid_shapes",
    "is_writable",
    "specs_of",
    "zero_bias",
]
