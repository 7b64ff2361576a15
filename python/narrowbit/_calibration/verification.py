"""Checks on a probe input that folds leave the float model's output unchanged."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit._calibration.activations import layer_input
from narrowbit._calibration.channel_flow import tensors_in
from narrowbit._calibration.folds import Fold
from narrowbit._calibration.inputs import Batch
from narrowbit._calibration.norms import probe_factors
from narrowbit._calibration.running import forked_rng

# Factors that are powers of two leave every bit of the output as it was, but for fp16's subnormals.
_TOLERANCE = 1e-5
_FP16_TOLERANCE = 1e-2


def verified_folds(model: nn.Module, folds: list[Fold], probe: Batch) -> list[Fold]:
    """Tries all the folds at once, and bisects if the output changes."""
    if not folds or not (reference := _outputs(model, [], probe)):
        return []
    has_fp16 = any(parameter.dtype == torch.float16 for parameter in model.parameters())
    tolerance = _FP16_TOLERANCE if has_fp16 else _TOLERANCE

    def change(trial: list[Fold]) -> float:
        return _largest_change(_outputs(model, trial, probe), reference)

    if change(folds) <= tolerance:
        return folds
    # A model whose sums have no fixed order differs from itself.
    limit = tolerance + 2 * min(change([]), _FP16_TOLERANCE)

    def sound(trial: list[Fold]) -> list[Fold]:
        if change(trial) <= limit:
            return trial
        half = len(trial) // 2
        return sound(trial[:half]) + sound(trial[half:]) if half else []

    return sound(folds)


def _outputs(model: nn.Module, folds: list[Fold], probe: Batch) -> list[Tensor]:
    """Applies factors to activations, which is what folding them does and copies no weight."""
    with ExitStack() as hooks, forked_rng(model):
        for fold in folds:
            factors = torch.where(fold.free, probe_factors(len(fold.free)), 1.0)
            divide = functools.partial(_divide_output, factors)
            hooks.enter_context(model.get_submodule(fold.source).register_forward_hook(divide))
            for name, columns in fold.consumers.items():
                multiply = functools.partial(_multiply_input, factors[columns])
                layer = model.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(multiply, with_kwargs=True))
        return [tensor for tensor in tensors_in(probe.run(model)) if tensor.is_floating_point()]


def _divide_output(factors: Tensor, module: nn.Module, args: object, output: Tensor) -> Tensor:
    return output / factors.to(output)


def _multiply_input(
    factors: Tensor, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Tensor], dict[str, Any]]:
    input = layer_input(args, kwargs)
    return (input * factors.to(input),), {}


def _largest_change(outputs: list[Tensor], references: list[Tensor]) -> float:
    if [tensor.shape for tensor in outputs] != [tensor.shape for tensor in references]:
        return float("inf")
    return max(map(_relative_change, outputs, references))


def _relative_change(output: Tensor, reference: Tensor) -> float:
    if torch.equal(output, reference):
        return 0.0
    # Masked logits are -inf, and must stay so.
    finite = reference.isfinite()
    if not torch.equal(output.isfinite(), finite):
        return float("inf")
    output, reference = output[finite].double(), reference[finite].double()
    return float((output - reference).norm() / reference.norm().clamp_min(1e-300))
