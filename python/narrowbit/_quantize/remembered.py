"""A model or a pipeline remembers the plan that made it, so that `save` can write it."""

from collections.abc import Iterable
from pathlib import Path

from torch import nn

from narrowbit._nn import QuantizedLinear
from narrowbit._nn.experts import QuantizedExperts
from narrowbit._quantize.plan import Plan
from narrowbit._quantize.plan_file import PLAN_FILE

_ATTRIBUTE = "_narrowbit_plan"


def quantized_count(models: Iterable[nn.Module]) -> int:
    modules = (module for model in models for module in model.modules())
    return sum(isinstance(module, QuantizedLinear | QuantizedExperts) for module in modules)


def remember_plan(holder: object, plan: Plan, models: Iterable[nn.Module]) -> None:
    vars(getattr(holder, "_orig_mod", holder))[_ATTRIBUTE] = plan, quantized_count(models)


def write_plan(holder: object, models: Iterable[nn.Module], folder: Path) -> None:
    """Writes nothing if more has been quantized since, as the plan would not give this model."""
    plan, count = vars(holder).get(_ATTRIBUTE, (None, 0))
    if plan is not None and count == quantized_count(models):
        plan.save(folder / PLAN_FILE)
