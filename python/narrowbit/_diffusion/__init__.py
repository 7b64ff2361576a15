"""diffusers' pipelines and models. Importing this does not import diffusers; `checkpoint` does."""

from narrowbit._diffusion.components import denoisers, is_pipeline
from narrowbit._diffusion.quantizing import quantize_pipeline
from narrowbit._diffusion.quiet import quiet_diffusers
from narrowbit._diffusion.sources import require_diffusers, source_kind

__all__ = [
    "denoisers",
    "is_pipeline",
    "quantize_pipeline",
    "quiet_diffusers",
    "require_diffusers",
    "source_kind",
]
