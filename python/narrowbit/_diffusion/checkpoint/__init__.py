"""Reads and writes diffusers' models and pipelines, in the formats of `narrowbit._checkpoint`.

A pipeline's folder is laid out as diffusers does it, and each quantized component says how it is
coded in its own config.json.
"""

from narrowbit._diffusion.checkpoint.loading import load
from narrowbit._diffusion.checkpoint.saving import save

__all__ = ["load", "save"]
