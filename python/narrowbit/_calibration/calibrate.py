"""Calibration for one scheme throughout, from sample inputs to a recipe."""

from typing import Any

import torch
from torch import nn

from narrowbit._calibration.activations import Activations
from narrowbit._calibration.assembly import assemble, check_ranges
from narrowbit._calibration.folds import Fold
from narrowbit._calibration.layer_error import LayerTrial
from narrowbit._calibration.observation import observe
from narrowbit._calibration.outliers import OUTLIER_ERROR, choose_weight_only
from narrowbit._calibration.recipe import Progress, Recipe
from narrowbit._calibration.smoothing import Smoothing, search_smoothing
from narrowbit._calibration.study import study_model
from narrowbit._nn import SCHEMES, Scheme
from narrowbit._nn.float_layers import weight_of


def calibrate(
    model: nn.Module,
    layers: dict[str, nn.Module],
    scheme: Scheme,
    calibration: object,
    tokenizer: Any,
    progress: Progress,
    *,
    smooths: bool = True,
) -> Recipe:
    """Runs the float model, which it leaves as it was."""
    schemes = dict.fromkeys(layers, scheme)
    if scheme.packing == "int4":
        wanted = dict.fromkeys(layers, (scheme,))
        study = study_model(
            model, layers, wanted, calibration, tokenizer, progress, smooths=smooths
        )
        return study.recipe(schemes)
    observation = observe(model, layers, calibration, tokenizer, progress, smooths=smooths)
    check_ranges(schemes, observation)
    search = _Search(layers, observation.records, scheme)
    search.run(observation.folds, progress)
    return assemble(layers, search.schemes, search.smoothings, observation)


class _Search:
    """Chooses each fold's factors and each layer's scheme, with one fold's weights in fp32."""

    def __init__(
        self, layers: dict[str, nn.Module], records: dict[str, Activations], scheme: Scheme
    ) -> None:
        self.schemes = dict.fromkeys(layers, scheme)
        self.smoothings: dict[Fold, Smoothing] = {}
        self._layers, self._records = layers, records
        self._weight_only = SCHEMES["int8-weight" if scheme.dtype == torch.int8 else "fp8-weight"]
        self._gains: dict[str, float] = {}

    def run(self, folds: list[Fold], progress: Progress) -> None:
        done = 0
        for fold in folds:
            trials = self._trials(fold)
            smoothing = self.smoothings[fold] = search_smoothing(fold, trials, self.schemes)
            for name, trial in trials.items():
                self._note_gain(name, trial, smoothing.errors[name])
            done += len(trials)
            progress("Searching", done, len(self._records))
        for name in [name for name in self._records if name not in self._gains]:
            trial = self._trial(name)
            self._note_gain(name, trial, trial.error(self.schemes[name]))
            done += 1
            progress("Searching", done, len(self._records))

        sizes = {name: weight_of(layer).numel() for name, layer in self._layers.items()}
        outliers = choose_weight_only(self._gains, sizes)
        self.schemes.update(dict.fromkeys(outliers, self._weight_only))
        # With a float input, the best factors are those that protect the weight.
        for fold in folds:
            if outliers.intersection(fold.consumers):
                self.smoothings[fold] = search_smoothing(fold, self._trials(fold), self.schemes)

    def _note_gain(self, name: str, trial: LayerTrial, error: float) -> None:
        self._gains[name] = error - trial.error(self._weight_only) if error > OUTLIER_ERROR else 0

    def _trial(self, name: str) -> LayerTrial:
        return LayerTrial(self._layers[name], self._records[name])

    def _trials(self, fold: Fold) -> dict[str, LayerTrial]:
        return {name: self._trial(name) for name in fold.consumers}
