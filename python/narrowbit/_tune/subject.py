"""What a search needs of the kind of model that it tunes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from narrowbit._calibration import Progress, Study
from narrowbit._calibration.memo import Memo
from narrowbit._quality.results import Case
from narrowbit._quantize import Plan
from narrowbit._tune.sensitivity import Probe


class Subject(Protocol):
    """It has three sets of data: for calibration, for the search, and for the gate."""

    name: str
    whole: Any  # the float model or pipeline, which is never changed
    model: nn.Module  # the module in which a plan's patterns name layers
    skip: list[str]  # within `model`
    harm: str  # what a harm is, for the report
    harm_is_score: bool  # whether it estimates the limited metric, or only grows with it
    smooths: bool
    calibration_source: str

    def identity(self) -> object:
        """All that the search's data depends on."""

    def prepare(self, memo: Memo, progress: Progress) -> None:
        """Makes the data that the model must write itself."""

    def plan_inputs(self) -> Any:
        """The calibration data as `quantize` takes it."""

    def study_inputs(self) -> Any:
        """The same, as inputs of `model`."""

    def probes(self) -> Sequence[Probe]: ...

    def run_workload(self) -> None:
        """Calls the model at the size whose speed counts."""

    def candidate(self, plan: Plan, study: Study) -> Any: ...

    def measure(self, candidate: Any, progress: Progress) -> float:
        """The limited metric, on the search's data."""

    def gate(self, candidate: Any, progress: Progress) -> Case: ...

    def add_calibration(self, folder: Path) -> None:
        """Writes what a plan in `folder` needs to be replayed."""

    def save(
        self, candidate: Any, folder: Path, add_files: Callable[[Path], None], *, force: bool
    ) -> None: ...


def random_signs(like: Tensor, seed: int) -> Tensor:
    """Drawn on the CPU, so that every device gets the same."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return (2 * bits - 1).to(like.device, torch.float32)
