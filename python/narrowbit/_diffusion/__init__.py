"""diffusers' pipelines and models. Only `checkpoint`, within this package, imports diffusers."""

from narrowbit._diffusion.components import denoisers, is_pipeline, uncompiled
from narrowbit._diffusion.quantizing import quantize_pipeline
from narrowbit._diffusion.report import PipelineReport
from narrowbit._diffusion.sources import is_pipeline_source, require_diffusers, source_kind

__all__ = [
    "PipelineReport",
    "denoisers",
    "is_pipeline",
    "is_pipeline_source",
    "quantize_pipeline",
    "require_diffusers",
    "source_kind",
    "uncompiled",
]
