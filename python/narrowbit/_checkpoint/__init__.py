"""Reads and writes checkpoints.

A format's reader turns its block of config.json into a `Coding` for each layer: a `Scheme`, which
`QuantizedLinear` runs, and reversible steps from the stored tensors to the layer's. A format's
writer turns the schemes back into a block.
"""

from narrowbit._checkpoint.configs import NarrowbitConfig, QuarkConfig
from narrowbit._checkpoint.loading import load
from narrowbit._checkpoint.quantizer import mark_quantized
from narrowbit._checkpoint.registration import register, unregister
from narrowbit._checkpoint.saving import save

__all__ = [
    "NarrowbitConfig",
    "QuarkConfig",
    "load",
    "mark_quantized",
    "register",
    "save",
    "unregister",
]
