"""Rounds layers to int4, with the statistics of one block in memory at a time."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import nn

from narrowbit._calibration.blocks import Recording
from narrowbit._calibration.compensation import Curvature, round_weight
from narrowbit._calibration.memo import Memo, Tensors
from narrowbit._calibration.moments import Moments, gather_moments
from narrowbit._calibration.observation import Observation
from narrowbit._calibration.protection import Int4Trial, search_protection
from narrowbit._calibration.recipe import Progress, Rounded
from narrowbit._calibration.running import evaluating
from narrowbit._calibration.smoothing import Smoothing
from narrowbit._nn import SCHEMES
from narrowbit._nn.float_layers import weight_of


@dataclass
class Int4Weights:
    """Nothing in it depends on the schemes of other layers, as all inputs are the float model's."""

    rounded: dict[str, Rounded] = field(default_factory=dict)
    smoothings: dict[str, Smoothing] = field(default_factory=dict)  # by the source of a fold
    compensated: set[str] = field(default_factory=set)

    def add(self, results: Tensors) -> None:
        for key, tensor in results.items():
            kind, _, name = key.partition(" ")
            if kind == "packed":
                self.rounded[name] = Rounded(tensor, results[f"scales {name}"])
            elif kind == "factors":
                self.smoothings[name] = Smoothing(results[f"alpha {name}"].item(), tensor, {})
            elif kind == "compensated":
                self.compensated.add(name)


def round_by_block(
    model: nn.Module,
    layers: dict[str, nn.Module],
    wanted: Collection[str],
    observation: Observation,
    recording: Recording,
    progress: Progress,
    memo: Memo,
) -> Int4Weights:
    weights = Int4Weights()
    blocks = [one for one in recording.order if any(own in wanted for own in recording.blocks[one])]
    with evaluating(model):
        for done, block in enumerate(blocks):
            progress("Rounding to int4", done, len(blocks))
            own = {name: layers[name] for name in recording.blocks[block]}
            work = functools.partial(_round_block, block, own, wanted, observation, recording)
            weights.add(memo(f"int4 {block}", work))
    return weights


def _round_block(
    block: str,
    layers: dict[str, nn.Module],
    wanted: Collection[str],
    observation: Observation,
    recording: Recording,
) -> Tensors:
    schemes = {
        name: SCHEMES["int4"].fitted(weight_of(one).shape[1]) for name, one in layers.items()
    }
    group_sizes = {name: scheme.group_size for name, scheme in schemes.items() if scheme}
    folds = [
        fold
        for fold in observation.folds
        if fold.consumers.keys() <= group_sizes.keys() and any(n in wanted for n in fold.consumers)
    ]
    needed = set(wanted).union(*(fold.consumers for fold in folds))
    watched = {name: layer for name, layer in layers.items() if name in needed}
    curvatures = _curvatures(gather_moments(watched, functools.partial(recording.replay, block)))

    results: Tensors = {}
    input_factors: Tensors = {}
    for fold in (fold for fold in folds if fold.consumers.keys() <= curvatures.keys()):
        trials = {
            name: Int4Trial(
                weight_of(layers[name]),
                curvatures[name],
                observation.records[name].amax,
                group_sizes[name],
            )
            for name in fold.consumers
        }
        if (best := search_protection(fold, trials)).alpha is not None:
            results[f"factors {fold.source}"] = best.factors
            results[f"alpha {fold.source}"] = torch.tensor(best.alpha, dtype=torch.float64)
            exact = fold.exact(best.factors)
            input_factors |= {name: exact[columns] for name, columns in fold.consumers.items()}
    for name in (name for name in layers if name in wanted):
        weight = weight_of(layers[name])
        inputs = weight.shape[1]
        factors = input_factors.get(name, torch.ones(inputs, dtype=torch.float32, device="cpu"))
        curvature = curvatures.get(name) or Curvature.flat(inputs, weight.device)
        rounded = round_weight(weight, factors, curvature, group_sizes[name])
        results |= {f"packed {name}": rounded.packed, f"scales {name}": rounded.scales}
        if name in curvatures:
            results[f"compensated {name}"] = torch.tensor(True)
    return results


def _curvatures(moments: dict[str, Moments]) -> dict[str, Curvature]:
    """Neighbours with one input share a factorisation. Each one's moments are freed in turn."""
    curvatures: dict[str, Curvature] = {}
    last, curvature = None, None
    for name in list(moments):
        own = moments.pop(name)
        if last is None or not torch.equal(own.products, last.products.to(own.products.device)):
            last, curvature = own, Curvature.of(own)
        if curvature is not None:
            curvatures[name] = curvature
    return curvatures
