"""Gives each layer of a model its scheme: the one for all, or that of its rule in a plan."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from torch import nn

from narrowbit._attention import models as attention_models
from narrowbit._calibration.outliers import fused_groups
from narrowbit._nn import SCHEMES, Scheme
from narrowbit._plan.plan import Plan
from narrowbit._plan.rules import Targets, apply_rules
from narrowbit._selection.layers import (
    EXPECTED_REASONS,
    PLANNED,
    SENSITIVE,
    Selection,
    layer_names,
    scheme_limit,
    select_layers,
)
from narrowbit._selection.listing import abridged, by_reason
from narrowbit._selection.patterns import FLOAT
from narrowbit._selection.sensitive import sensitive_modules

# It takes every layer that any scheme takes.
_LEAST_DEMANDING = SCHEMES["int8-weight"]


@dataclass(frozen=True)
class Assignment:
    selection: Selection
    schemes: dict[str, Scheme]  # of the selected layers and experts
    # The rest is a plan's.
    candidates: dict[str, nn.Module] = field(default_factory=dict)  # what its calibration studies
    blocks: list[str] = field(default_factory=list)  # that get 8-bit attention
    warnings: list[str] = field(default_factory=list)


def assign(
    model: nn.Module,
    scheme: Scheme | Plan,
    *,
    skip: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    by_name: Collection[str] = (),
    is_loaded: bool = True,
) -> Assignment:
    """A plan takes the children in `by_name` only by patterns that start with their names."""
    if isinstance(scheme, Plan):
        return _follow(scheme, model, by_name, is_loaded)
    selection = select_layers(model, scheme, skip, include=include, is_loaded=is_loaded)
    return Assignment(selection, dict.fromkeys(selection.aliases, scheme))


def plan_candidates(
    model: nn.Module, skip: Iterable[str] | None, *, is_loaded: bool = True
) -> Selection:
    """Every layer and experts module that some plan could quantize."""
    sensitive = _sensitive_names(model)
    include = ["*"] if sensitive else None
    selection = select_layers(model, _LEAST_DEMANDING, skip, include=include, is_loaded=is_loaded)
    selection.sensitive = sensitive & selection.aliases.keys()
    return selection


def usable_schemes(model: nn.Module, schemes: Sequence[Scheme]) -> dict[str, list[Scheme]]:
    """Those that can quantize each layer or experts module, in the model's order."""
    return {
        names[0]: [own for own in schemes if scheme_limit(model, layer, names, own) is None]
        for layer, names in layer_names(model).items()
    }


def check_not_empty(subject: str, selection: Selection) -> None:
    if selection.aliases:
        return
    why = "has no float nn.Linear or Conv1D; is it quantized already?"
    if selection.kept_float:
        reasons = by_reason(selection.kept_float).items()
        listed = "; ".join(f"{abridged(names)} ({reason})" for reason, names in reasons)
        why = f"all of them stay float: {listed}"
    raise ValueError(f"{subject} needs a layer to quantize, but {why}")


def _sensitive_names(model: nn.Module) -> set[str]:
    sensitive = set(sensitive_modules(model))
    return {names[0] for layer, names in layer_names(model).items() if layer in sensitive}


def _follow(plan: Plan, model: nn.Module, by_name: Collection[str], is_loaded: bool) -> Assignment:
    try:
        candidates = plan_candidates(model, plan.skip, is_loaded=is_loaded)
    except ValueError as error:
        raise ValueError(f"{plan.origin}: {str(error).removeprefix('quantize: ')}") from None
    check_not_empty("quantize: `model`", candidates)
    names = {aliases[0]: aliases for aliases in layer_names(model).values()}
    targets = Targets("layer", names, candidates.kept_float, _sensitive_names(model), by_name)
    decided, warnings = apply_rules(f"{plan.origin}: rule", plan.rules, targets)
    selection, schemes = Selection(), {}
    for name, aliases in names.items():
        wanted, layer = decided.get(name, FLOAT), model.get_submodule(name)
        reason = candidates.kept_float.get(name)
        if wanted == FLOAT and reason not in EXPECTED_REASONS:
            reason = SENSITIVE if name in targets.sensitive else PLANNED
        if reason := reason or scheme_limit(model, layer, aliases, SCHEMES[wanted]):
            selection.kept_float[name] = reason
        else:
            selection.add(layer, aliases)
            schemes[name] = SCHEMES[wanted]
    _check_fused(plan, {name: decided.get(name, FLOAT) for name in candidates.layers})
    check_not_empty(plan.origin, selection)
    blocks, more_warnings = _attention_blocks(plan, model)
    return Assignment(selection, schemes, candidates.layers, blocks, warnings + more_warnings)


def _check_fused(plan: Plan, schemes: dict[str, str]) -> None:
    for group in fused_groups(schemes):
        if len({schemes[name] for name in group}) > 1:
            parts = ", ".join(f"{name.rpartition('.')[2]} {schemes[name]}" for name in group)
            raise ValueError(
                f"{plan.origin}: the rules give the projections of "
                f"`{group[0].rpartition('.')[0] or 'model'}` different schemes ({parts}), "
                "but vLLM fuses them and needs one"
            )


def _attention_blocks(plan: Plan, model: nn.Module) -> tuple[list[str], list[str]]:
    if not plan.attention:
        return [], []
    if any(rule.scheme != FLOAT for rule in plan.attention):
        attention_models.check_choice(plan.origin, model, "int8")
    names = {name: [name] for name in attention_models.attention_blocks(model)}
    targets = Targets("attention block", names)
    decided, warnings = apply_rules(f"{plan.origin}: attention rule", plan.attention, targets)
    blocks = [name for name in names if decided.get(name, FLOAT) != FLOAT]
    attention_models.check_blocks(plan.origin, model, blocks)
    return blocks, warnings
