"""The steps of calibration, from sample inputs to a recipe."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import nn

from narrowbit._calibration.activations import Activations, record_activations
from narrowbit._calibration.folds import Fold, find_folds
from narrowbit._calibration.inputs import Batch, as_batches, keeping_probes
from narrowbit._calibration.layer_error import LayerTrial, static_scale
from narrowbit._calibration.outliers import OUTLIER_ERROR, choose_weight_only, fused_groups
from narrowbit._calibration.recipe import LayerRecipe, Progress, Recipe
from narrowbit._calibration.running import evaluating
from narrowbit._calibration.sampling import sample_text
from narrowbit._calibration.smoothing import Smoothing, search_smoothing
from narrowbit._calibration.verification import verified_folds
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
    with evaluating(model):
        batches, total = _inputs(model, calibration, tokenizer, progress)
        probes: list[Batch] = []
        batches = keeping_probes(batches, probes)
        records, count = record_activations(model, layers, batches, total, progress)
        _check_coverage(layers, records, scheme)
        folds = find_folds(model, layers, probes[0]) if smooths else []
        for probe in probes:
            folds = verified_folds(model, folds, probe)
    folds = [fold for fold in folds if fold.consumers.keys() <= records.keys()]

    search = _Search(layers, records, scheme)
    search.run(folds, progress)
    recipe = Recipe({name: LayerRecipe(search.schemes[name]) for name in layers}, inputs=count)
    recipe.unreached = [name for name in layers if name not in records]
    for fold, smoothing in search.smoothings.items():
        if smoothing.alpha is not None:
            _add_fold(recipe, fold, smoothing)
    _add_static_scales(recipe, records)
    return recipe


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


def _check_coverage(
    layers: dict[str, nn.Module], records: dict[str, Activations], scheme: Scheme
) -> None:
    if not records:
        raise ValueError(
            "quantize: `calibration` reached no layer, but needs inputs with unmasked tokens"
        )
    blind = [name for name in layers if name not in records or not records[name].amax.any()]
    if blind and scheme.activations == "static":
        others = f" and {len(blind) - 1} more" if len(blind) > 1 else ""
        raise ValueError(
            f"quantize: `calibration` gives no nonzero input to `{blind[0]}`{others}, but scheme "
            f"{scheme.name} needs the range of each layer's input; add inputs or use `skip`"
        )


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


def _add_fold(recipe: Recipe, fold: Fold, smoothing: Smoothing) -> None:
    factors = smoothing.factors
    if fold.norm is None:
        recipe.layers[fold.source].output_factors = factors
    else:
        values, factors = fold.norm.divided(factors)
        module = fold.norm.module
        recipe.norm_values += [(module.get_parameter(key), values[key]) for key in values]
    for name, columns in fold.consumers.items():
        recipe.layers[name].input_factors = factors.cpu()[columns]
        recipe.layers[name].alpha = smoothing.alpha


def _add_static_scales(recipe: Recipe, records: dict[str, Activations]) -> None:
    static = {
        name: own for name, own in recipe.layers.items() if own.scheme.activations == "static"
    }
    for group in fused_groups(static):
        scale = max(
            static_scale(records[name].amax, static[name].input_factors, static[name].scheme)
            for name in group
        )
        for name in group:
            static[name].input_scale = scale
