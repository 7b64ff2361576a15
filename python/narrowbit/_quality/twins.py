"""Keeps a candidate apart from its reference, since a model against itself always passes."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from narrowbit._diffusion.components import is_pipeline, models_of
from narrowbit._nn.census import scheme_name
from narrowbit._nn.compiled import uncompiled


def copy_sharing(model: nn.Module, name: str, shared: Mapping[int, Tensor]) -> nn.Module:
    """`shared` has what the copy holds in the place of each tensor, by that tensor's id."""
    for module in uncompiled(model).modules():
        # A function is not copied, so it would go on calling the float model.
        if inspect.isfunction(vars(module).get("forward")):
            raise ValueError(
                f"a `forward` in {name} was replaced, as by torch.compile, so the gate cannot "
                "quantize a copy; give its folder, or a candidate that is quantized already"
            )
    return copy.deepcopy(model, dict(shared))


def check_distinct(reference: Any, candidate: Any) -> None:
    models = _models(candidate)
    if models <= _models(reference) and any(map(scheme_name, models)):
        raise ValueError(
            "the reference and the candidate are one quantized model, as narrowbit.quantize works "
            "in place; quantize a copy, or give the float model and `scheme`"
        )


def _models(source: Any) -> set[nn.Module]:
    if is_pipeline(source):
        return set(models_of(source).values())
    return {uncompiled(source)} if isinstance(source, nn.Module) else set()
