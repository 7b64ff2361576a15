"""A pipeline's models, and which of them `quantize` takes."""

import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from narrowbit._nn import Scheme
from narrowbit._nn.compiled import uncompiled
from narrowbit._plan import Plan
from narrowbit._plan.rules import component_of
from narrowbit._selection.layers import checked_entries
from narrowbit._selection.patterns import FLOAT

_DENOISER_NAME = re.compile(r"(^|_)(transformer|unet)(_|$)")
# For the likes of `prior` and `decoder`, which may be anything.
_DENOISER_CLASS = re.compile(r"Transformer|UNet")


def is_pipeline(value: object) -> bool:
    utils = sys.modules.get("diffusers.pipelines.pipeline_utils")
    return utils is not None and isinstance(value, utils.DiffusionPipeline)


def models_of(pipeline: Any) -> dict[str, nn.Module]:
    components = pipeline.components.items()
    return {name: uncompiled(each) for name, each in components if isinstance(each, nn.Module)}


def is_denoiser(name: str, class_name: str) -> bool:
    by_class = _DENOISER_CLASS.search(class_name) and not re.search("encoder|vae", name)
    return bool(_DENOISER_NAME.search(name) or by_class)


def denoisers(pipeline: Any) -> dict[str, nn.Module]:
    """The models that run at each step, by their names in the pipeline."""
    models = models_of(pipeline).items()
    return {name: model for name, model in models if is_denoiser(name, type(model).__name__)}


@dataclass(frozen=True)
class Choice:
    components: list[str]
    # The entries that are left once those that name components are taken out.
    skip: list[str]
    include: list[str]
    # For a plan: the chosen components that are not denoisers, and those that are not chosen.
    by_name: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def options(self, scheme: Scheme | Plan) -> dict[str, Any]:
        """The keywords that quantize a model of just the chosen components."""
        if isinstance(scheme, Scheme):
            return {"scheme": scheme, "skip": self.skip, "include": self.include}
        rules = tuple(
            rule
            for rule in scheme.rules
            if rule.scheme != FLOAT or component_of(rule.pattern) not in self.left_out
        )
        plan = replace(scheme, rules=rules, skip=tuple(self.skip))
        return {"scheme": plan, "by_name": self.by_name}


def choose(
    classes: dict[str, str],
    scheme: Scheme | Plan,
    skip: Iterable[str] | None,
    include: Iterable[str] | None,
) -> Choice:
    """`classes` has the class name of each model."""
    if isinstance(scheme, Scheme):
        return _by_entries(classes, skip, include)
    named = {component_of(rule.pattern) for rule in scheme.rules if rule.scheme != FLOAT}
    added = [name for name, own in classes.items() if name in named and not is_denoiser(name, own)]
    choice = _by_entries(classes, scheme.skip, added)
    left_out = [name for name in classes if name not in choice.components]
    return replace(choice, by_name=added, left_out=left_out)


def _by_entries(
    classes: dict[str, str], skip: Iterable[str] | None, include: Iterable[str] | None
) -> Choice:
    """To name a component names none of its layers."""
    added, include = _split(checked_entries("include", include), classes)
    removed, skip = _split(checked_entries("skip", skip), classes)
    chosen = [
        name
        for name, class_name in classes.items()
        if (name in added or is_denoiser(name, class_name)) and name not in removed
    ]
    if not chosen:
        raise ValueError(
            "quantize: the pipeline needs a component to quantize, but has no denoiser that is not "
            f"in `skip`; name one of {', '.join(classes)} in `include`"
        )
    for entry in include:
        if (name := entry.partition(".")[0]) in classes and name not in chosen:
            raise ValueError(
                f"quantize: `include` has {entry!r}, but needs the whole of {name!r}; "
                "name the parts of it that stay float in `skip`"
            )
    return Choice(chosen, skip, include)


def _split(entries: list[str], names: Collection[str]) -> tuple[set[str], list[str]]:
    """The components that the entries name, and the entries that name none."""
    named = {entry: [name for name in names if fnmatchcase(name, entry)] for entry in entries}
    rest = [entry for entry in entries if not named[entry]]
    return {name for matches in named.values() for name in matches}, rest
