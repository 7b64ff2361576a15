"""Reads and writes checkpoints.

A format's reader turns its block of config.json into a `Scheme` for each layer, `QuantizedLinear`
runs that scheme, and a format's writer turns the schemes back into a block.
"""

from narrowbit._checkpoint.loading import load
from narrowbit._checkpoint.quantizer import mark_quantized
from narrowbit._checkpoint.saving import save

__all__ = ["load", "mark_quantized", "save"]
