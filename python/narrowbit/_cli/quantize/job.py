"""What `narrowbit quantize` is asked for, and what came of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from narrowbit._checkpoint.files import Source
from narrowbit._nn import Scheme
from narrowbit._plan import Plan
from narrowbit._quantize import QuantizationReport

_JSON_VERSION = 1


@dataclass(frozen=True)
class Job:
    source: Source
    target: Path
    scheme: Scheme | Plan
    calibration: str | None  # "none", "self", or the name of the file that held `text`
    text: str | None
    skip: list[str] | None
    include: list[str] | None
    attention: str | None
    format: str | None
    force: bool
    device: torch.device


@dataclass(frozen=True)
class Outcome:
    report: QuantizationReport
    output: Path
    calibration: str
    streamed: bool
    source_bytes: int
    saved_bytes: int

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": _JSON_VERSION,
            "output": str(self.output),
            "calibration": self.calibration,
            "streamed": self.streamed,
            "source_bytes": self.source_bytes,
            "saved_bytes": self.saved_bytes,
            **self.report.to_dict(),
        }


def bytes_in(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)
