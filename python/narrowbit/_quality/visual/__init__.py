"""The quality gate for pictures and clips."""

from narrowbit._quality.visual.media_gate import gate_media
from narrowbit._quality.visual.pairing import is_media
from narrowbit._quality.visual.pipeline_gate import gate_pipelines

__all__ = ["gate_media", "gate_pipelines", "is_media"]
