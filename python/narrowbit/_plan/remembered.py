"""A model or a pipeline remembers the plan that made it, so that `save` can write it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import nn

from narrowbit._file_names import PLAN_FILE
from narrowbit._nn.census import layer_schemes
from narrowbit._nn.compiled import uncompiled
from narrowbit._plan.plan import Plan
from narrowbit._plan.plan_file import as_text

_ATTRIBUTE = "_narrowbit_plan"


def remember_plan(
    holder: object,
    plan: Plan,
    models: Iterable[nn.Module],
    beside: Mapping[str, bytes] | None = None,
) -> None:
    """`beside` holds the files that the plan names, by their names."""
    remember_files(holder, {PLAN_FILE: as_text(plan.to_dict()).encode(), **(beside or {})}, models)


def remember_files(holder: object, files: Mapping[str, bytes], models: Iterable[nn.Module]) -> None:
    """As bytes, so that a plan which this release cannot read is neither an error nor lost."""
    vars(uncompiled(holder))[_ATTRIBUTE] = files, layer_schemes(models)


def write_plan(holder: object, models: Iterable[nn.Module], folder: Path) -> None:
    """Writes nothing if a scheme has changed since, as the plan would not give this model."""
    files, schemes = vars(holder).get(_ATTRIBUTE, ({}, []))
    if files and schemes == layer_schemes(models):
        for name, content in files.items():
            (folder / name).write_bytes(content)
