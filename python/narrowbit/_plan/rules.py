"""Finds the rule of a plan that decides each layer, or each attention block."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from narrowbit._plan.plan import Rule
from narrowbit._selection.listing import abridged, by_reason
from narrowbit._selection.patterns import FLOAT, Names, literal


@dataclass(frozen=True)
class Targets:
    """What rules are matched against. Each goes by the first of its names."""

    noun: str
    names: Mapping[str, Sequence[str]]
    barred: Mapping[str, str] = field(default_factory=dict)  # why no scheme can take it
    sensitive: Collection[str] = ()
    # Components of a pipeline, which only a pattern that starts with their name can take.
    by_name: Collection[str] = ()


def apply_rules(
    label: str, rules: Sequence[Rule], targets: Targets
) -> tuple[dict[str, str], list[str]]:
    """The scheme of each target that a rule decides, and a warning for each idle rule."""
    decided: dict[str, str] = {}
    warnings = []
    owners = {alias: name for name, aliases in targets.names.items() for alias in aliases}
    index = Names(owners)
    for rule in rules:
        where = f"{label} {rule.pattern!r} ({rule.scheme})"
        matches = _open_to(rule, (owners[own] for own in index.covered_by(rule.pattern)), targets)
        if not matches:
            raise ValueError(f"{where} matches no {targets.noun}; {_hint(targets)}")
        reached = _reached(rule, matches, targets, decided)
        usable = [name for name in reached if name not in targets.barred]
        if not usable and rule.scheme != FLOAT:
            reasons = by_reason({name: targets.barred.get(name, "sensitive") for name in matches})
            listed = "; ".join(f"{abridged(names)} ({why})" for why, names in reasons.items())
            raise ValueError(f"{where} matches only layers that it cannot take: {listed}")
        if usable and all(name in decided for name in usable):
            warnings.append(f"{where} has no effect, as earlier rules take all that it matches")
        for name in reached:
            decided.setdefault(name, rule.scheme)
    return decided, warnings


def _open_to(rule: Rule, covered: Iterable[str], targets: Targets) -> list[str]:
    closed = () if rule.scheme == FLOAT else {*targets.by_name} - {component_of(rule.pattern)}
    return [name for name in dict.fromkeys(covered) if component_of(name) not in closed]


def _reached(
    rule: Rule, matches: list[str], targets: Targets, decided: Collection[str]
) -> list[str]:
    """A rule passes over sensitive layers unless it is about nothing else."""
    ordinary = [name for name in matches if name not in targets.sensitive]
    if rule.scheme == FLOAT or not ordinary:
        return matches
    # No pattern tells FLUX's `proj_out` from its blocks'. So its name will do once they are taken.
    if all(name in decided or name in targets.barred for name in ordinary):
        return [name for name in matches if name in ordinary or literal(name) == rule.pattern]
    return ordinary


def component_of(name: str) -> str:
    return name.partition(".")[0]


def _hint(targets: Targets) -> str:
    usable = [name for name in targets.names if name not in targets.barred]
    if not usable:
        return "the model has none that a plan can take"
    return f"it needs a name such as {usable[-1]!r}, the end of one, or a glob"
