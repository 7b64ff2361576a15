"""The first step of any calibration: one run of the float model on all the inputs."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch import nn

from narrowbit._calibration.activations import Activations, record_activations
from narrowbit._calibration.blocks import Recording
from narrowbit._calibration.fingerprint import digesting
from narrowbit._calibration.folds import Fold, find_folds
from narrowbit._calibration.inputs import Batch, as_batches, keeping_probes
from narrowbit._calibration.recipe import Progress
from narrowbit._calibration.running import evaluating
from narrowbit._calibration.sampling import sample_text
from narrowbit._calibration.verification import verified_folds


@dataclass(frozen=True)
class Observation:
    records: dict[str, Activations]  # of the layers that were reached
    folds: list[Fold]
    inputs: int
    fingerprint: str


def observe(
    model: nn.Module,
    layers: dict[str, nn.Module],
    calibration: object,
    tokenizer: Any,
    progress: Progress,
    *,
    smooths: bool,
    recording: Recording | None = None,
) -> Observation:
    """Leaves the model as it was."""
    with evaluating(model):
        batches, total = _inputs(model, calibration, tokenizer, progress)
        probes: list[Batch] = []
        digest = hashlib.sha256()
        batches = keeping_probes(digesting(batches, digest), probes)
        with recording.hooked() if recording else contextlib.nullcontext():
            batches = recording.following(batches) if recording else batches
            records, count = record_activations(model, layers, batches, total, progress)
        if not records:
            raise ValueError(
                "quantize: `calibration` reached no layer, but needs inputs with unmasked tokens"
            )
        folds = find_folds(model, layers, probes[0]) if smooths else []
        for probe in probes:
            folds = verified_folds(model, folds, probe)
    folds = [fold for fold in folds if fold.consumers.keys() <= records.keys()]
    return Observation(records, folds, count, digest.hexdigest())


def _inputs(
    model: nn.Module, calibration: object, tokenizer: Any, progress: Progress
) -> tuple[Iterator[Batch], int]:
    """The batches, and how many they are (0 if that is not known)."""
    if isinstance(calibration, str) and calibration == "self":
        calibration = sample_text(model, progress).split(1)
    batches = as_batches(calibration, model, tokenizer)
    first = next(batches, None)
    if first is None:
        raise ValueError("quantize: `calibration` is empty, but needs at least one input")
    try:
        total = len(calibration) if isinstance(calibration, Sized) else 0
    except TypeError:  # a DataLoader over a stream
        total = 0
    return itertools.chain([first], batches), total
