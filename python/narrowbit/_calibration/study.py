"""Calibrates layers for several schemes at once, so that any mix of them can then be put together.

What a layer gets in a scheme depends only on the float model and the data. So `tune` can try many
plans for the price of one, and a plan replays to the same bytes without the others.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from narrowbit._calibration.assembly import assemble, check_ranges
from narrowbit._calibration.blocks import Recording
from narrowbit._calibration.folds import Fold
from narrowbit._calibration.four_bit import Int4Weights, round_by_block
from narrowbit._calibration.layer_error import LayerTrial
from narrowbit._calibration.memo import Memo, Tensors, no_memo
from narrowbit._calibration.observation import Observation, observe
from narrowbit._calibration.recipe import Progress, Recipe
from narrowbit._calibration.smoothing import Smoothing, search_smoothing
from narrowbit._nn import Scheme


def takes_calibration(scheme: Scheme) -> bool:
    return scheme.activations != "float" or scheme.packing == "int4"


@dataclass
class Study:
    layers: dict[str, nn.Module]
    observation: Observation
    int4: Int4Weights = field(default_factory=Int4Weights)
    # By the source of a fold and a scheme that quantizes its input.
    smoothings: dict[tuple[str, Scheme], Smoothing] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        return self.observation.fingerprint

    def recipe(self, schemes: Mapping[str, Scheme]) -> Recipe:
        """The layers that `schemes` leaves out stay float."""
        chosen = ((fold, self._smoothing(fold, schemes)) for fold in self.observation.folds)
        smoothings = {fold: own for fold, own in chosen if own is not None}
        recipe = assemble(self.layers, schemes, smoothings, self.observation)
        for name, own in recipe.layers.items():
            if own.scheme.packing == "int4":
                own.rounded = self.int4.rounded[name]
                recipe.compensated += [name] if name in self.int4.compensated else []
        return recipe

    def _smoothing(self, fold: Fold, schemes: Mapping[str, Scheme]) -> Smoothing | None:
        """Where its consumers differ, int4 decides: its codes hold the factors already."""
        own = [schemes[name] for name in fold.consumers if name in schemes]
        if any(scheme.packing == "int4" for scheme in own):
            return self.int4.smoothings.get(fold.source)
        lead = next((scheme for scheme in own if scheme.activations != "float"), None)
        return None if lead is None else self.smoothings[fold.source, lead]


def study_model(
    model: nn.Module,
    layers: dict[str, nn.Module],
    wanted: Mapping[str, Sequence[Scheme]],
    calibration: object,
    tokenizer: Any,
    progress: Progress,
    *,
    smooths: bool = True,
    memo: Memo = no_memo,
) -> Study:
    """`wanted` has the schemes to prepare for some of `layers`. Any of these may take factors."""
    int4 = {name for name, own in wanted.items() if any(one.packing == "int4" for one in own)}
    recording = Recording(model, layers) if int4 else None
    observation = observe(
        model, layers, calibration, tokenizer, progress, smooths=smooths, recording=recording
    )
    for name, own in wanted.items():
        for scheme in own:
            check_ranges({name: scheme}, observation)
    study = Study(layers, observation)
    if recording is not None:
        study.int4 = round_by_block(model, layers, int4, observation, recording, progress, memo)
    jobs = dict.fromkeys(
        (fold, scheme)
        for fold in observation.folds
        for name in fold.consumers
        for scheme in wanted.get(name, ())
        if scheme.activations != "float"
    )
    for done, (fold, scheme) in enumerate(jobs):
        progress("Smoothing", done, len(jobs))
        work = functools.partial(_smoothed, study, fold, scheme)
        found = memo(f"{scheme.name} {fold.source}", work)
        alpha = found["alpha"].item()
        smoothing = Smoothing(None if math.isnan(alpha) else alpha, found["factors"], {})
        study.smoothings[fold.source, scheme] = smoothing
    return study


def _smoothed(study: Study, fold: Fold, scheme: Scheme) -> Tensors:
    records = study.observation.records
    trials = {name: LayerTrial(study.layers[name], records[name]) for name in fold.consumers}
    best = search_smoothing(fold, trials, dict.fromkeys(trials, scheme))
    alpha = torch.tensor(best.alpha or math.nan, dtype=torch.float64)
    return {"alpha": alpha, "factors": best.factors}
