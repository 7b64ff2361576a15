"""A plan: which scheme each layer gets, which blocks get 8-bit attention, and on what data."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

from narrowbit._atomic_file import write_atomically
from narrowbit._nn import SCHEMES, Scheme, get_scheme
from narrowbit._parsing import check_version, shown
from narrowbit._plan import plan_file
from narrowbit._plan.plan_file import checked_list, checked_object
from narrowbit._selection.patterns import FLOAT, short_rules

VERSION = 1
_UNMIXABLE = ("nf4", "fp4")
LAYER_SCHEMES = (FLOAT, *(name for name in SCHEMES if name not in _UNMIXABLE))
ATTENTION_SCHEMES = (FLOAT, "int8")
_MAX_TEXT = 4096  # of a pattern or a path
_UNNAMED = "plan"


@dataclass(frozen=True)
class Rule:
    pattern: str
    scheme: str


@dataclass(frozen=True)
class CalibrationRecord:
    source: str  # "self", a file's path, or "inputs" for what was given in Python
    sha256: str = ""  # of the model's inputs; a plan written by hand has none


@dataclass(frozen=True)
class Plan:
    """Ordered rules for `quantize`. The first that matches a layer gives it its scheme.

    Patterns match as `skip` entries do, and a layer that none matches stays float. `attention`
    does the same for attention blocks. `narrowbit.tune` also fills in `inputs`, the calibration
    inputs, and `report`, the gate's; neither is saved.
    """

    rules: tuple[Rule, ...]
    attention: tuple[Rule, ...] = ()
    skip: tuple[str, ...] = ()
    calibration: CalibrationRecord | None = None
    inputs: Any = field(default=None, compare=False, repr=False)
    report: Any = field(default=None, compare=False, repr=False)
    origin: str = field(default=_UNNAMED, compare=False, repr=False)  # its file, for errors

    def __post_init__(self) -> None:
        for name in ("rules", "attention", "skip"):
            entries = checked_list(f"{self.origin}: {name}", getattr(self, name))
            object.__setattr__(self, name, tuple(entries))
        for number, rule in enumerate(self.rules, 1):
            _check_rule(f"{self.origin}: rule {number}", rule, LAYER_SCHEMES)
        for number, rule in enumerate(self.attention, 1):
            _check_rule(f"{self.origin}: attention rule {number}", rule, ATTENTION_SCHEMES)
        for number, entry in enumerate(self.skip, 1):
            _check_text(f"{self.origin}: skip entry {number}", entry, "a name or a glob")
        if self.calibration is not None:
            _check_record(f"{self.origin}: calibration", self.calibration)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a plan's file, or the one in a checkpoint's folder."""
        file = plan_file.file_at(path)
        return cls.from_dict(plan_file.read_json(file), origin=str(file))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON. The file appears complete or not at all."""
        write_atomically("plan", plan_file.file_at(path), plan_file.as_text(self.to_dict()))

    @classmethod
    def from_dict(cls, content: object, *, origin: str = _UNNAMED) -> Self:
        if isinstance(content, Mapping) and "version" in content:
            check_version(f"{origin}: version", content["version"], VERSION)
        optional = ("attention", "skip", "calibration")
        fields = checked_object(origin, content, ("version", "rules"), optional)
        if (record := fields.get("calibration")) is not None:
            where = f"{origin}: calibration"
            record = CalibrationRecord(**checked_object(where, record, ("source",), ("sha256",)))
        rules = _read_rules(origin, "rules", "rule", fields["rules"])
        blocks = _read_rules(origin, "attention", "attention rule", fields.get("attention", ()))
        return cls(rules, blocks, fields.get("skip", ()), record, origin=origin)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "rules": [*map(dataclasses.asdict, self.rules)],
            "attention": [*map(dataclasses.asdict, self.attention)],
            "skip": [*self.skip],
            "calibration": self.calibration and dataclasses.asdict(self.calibration),
        }


def plan_for(
    schemes: Mapping[str, str],
    attention: Mapping[str, str],
    *,
    sensitive: Collection[str] = (),
    skip: Iterable[str] | None = None,
    calibration: CalibrationRecord | None = None,
) -> Plan:
    """Short rules for the scheme of every layer that a plan could take, and of every block.

    `sensitive` names the layers that `*` does not take.
    """
    rules = tuple(Rule(*rule) for rule in short_rules(schemes, sensitive))
    blocks = tuple(Rule(*rule) for rule in short_rules(attention, ()))
    return Plan(rules, blocks, tuple(skip or ()), calibration)


# What `quantize` takes as `scheme`.
SchemeOrPlan = str | Scheme | Plan | Mapping[str, Any] | os.PathLike[str]


def scheme_or_plan(given: SchemeOrPlan, **choices: object) -> Scheme | Plan:
    """`choices` are the options that a plan leaves no room for."""
    if not names_plan(given):
        return get_scheme(cast(str | Scheme, given))
    for option, value in choices.items():
        if value:
            raise ValueError(f"quantize: `{option}` cannot go with a plan; say it in the plan")
    return as_plan(given)


def names_plan(given: object) -> bool:
    is_json_name = isinstance(given, str) and given.lower().endswith(".json")
    return is_json_name or isinstance(given, Plan | Mapping | os.PathLike)


def as_plan(given: Any) -> Plan:
    if isinstance(given, Mapping):
        return Plan.from_dict(given)
    return given if isinstance(given, Plan) else Plan.load(given)


def schemes_in(scheme: Scheme | Plan) -> list[Scheme]:
    if isinstance(scheme, Scheme):
        return [scheme]
    names = dict.fromkeys(rule.scheme for rule in scheme.rules)
    return [SCHEMES[name] for name in names if name != FLOAT]


def _read_rules(origin: str, key: str, noun: str, value: object) -> tuple[Rule, ...]:
    return tuple(
        Rule(**checked_object(f"{origin}: {noun} {number}", rule, ("pattern", "scheme")))
        for number, rule in enumerate(checked_list(f"{origin}: {key}", value), 1)
    )


def _check_rule(where: str, rule: object, schemes: Sequence[str]) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"{where} is {shown(rule)}, but needs to be a Rule; use Plan.from_dict")
    _check_text(f"{where}: pattern", rule.pattern, "a name or a glob")
    if rule.scheme in schemes:
        return
    said = f"{where} ({shown(rule.pattern)}) has scheme {shown(rule.scheme)}"
    if rule.scheme in _UNMIXABLE and "int4" in schemes:
        raise ValueError(f"{said}, which no standard format holds with others; use int4")
    raise ValueError(f"{said}, but needs one of {', '.join(schemes)}")


def _check_record(where: str, record: object) -> None:
    if not isinstance(record, CalibrationRecord):
        raise TypeError(f"{where} is {shown(record)}, but needs to be a CalibrationRecord")
    _check_text(f"{where} source", record.source, "self, inputs or a file's path")
    if record.source == "none":
        raise ValueError(f'{where} source is "none"; leave the record out for no calibration')
    if not (isinstance(record.sha256, str) and re.fullmatch("([0-9a-f]{64})?", record.sha256)):
        raise ValueError(
            f"{where} sha256 is {shown(record.sha256)}, but needs 64 lower-case hexadecimal digits"
        )


def _check_text(where: str, text: object, kind: str) -> None:
    if not isinstance(text, str) or not 0 < len(text) <= _MAX_TEXT:
        raise ValueError(f"{where} is {shown(text)}, but needs to be {kind}")
