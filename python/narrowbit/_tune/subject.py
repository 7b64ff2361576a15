"""What a search needs of the kind of model that it tunes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from narrowbit._attention.models import pretrained_parts
from narrowbit._attention.saved import saved_choice
from narrowbit._calibration import Progress, Study
from narrowbit._calibration.memo import Memo
from narrowbit._diffusion.components import is_pipeline, models_of
from narrowbit._nn.diffusers_models import is_diffusers_model
from narrowbit._plan import Plan
from narrowbit._quality.results import Case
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


def models_in(subject: Subject) -> list[nn.Module]:
    whole = subject.whole
    return list(models_of(whole).values()) if is_pipeline(whole) else [whole]


def check_searchable(subject: Subject) -> None:
    """What only a model object can have wrong."""
    for model in models_in(subject):
        has_attention = is_diffusers_model(model) or pretrained_parts(model)
        if has_attention and saved_choice(model):
            raise ValueError(
                f"{subject.name} has 8-bit attention already; start from the float model"
            )
    tensors = (*subject.model.parameters(), *subject.model.buffers())
    if any(tensor.is_inference() for tensor in tensors):
        raise ValueError(
            f"{subject.name} was loaded under torch.inference_mode, which rules out the gradients "
            "that the search needs; load it outside, or give its folder"
        )
