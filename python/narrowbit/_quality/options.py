"""The options of a gate: what each takes and where it applies, for Python, commands and suites."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import torch

from narrowbit._attention.models import CHOICES as ATTENTION_CHOICES
from narrowbit._nn import SCHEMES
from narrowbit._plan import Plan
from narrowbit._quality.language.windows import SHORTEST
from narrowbit.ops._arguments import dtype_name

Kind = Literal["language models", "pipelines", "images or clips"]
Spelling = Callable[[str], str]  # how the user writes an option's name

_TEXT: tuple[Kind, ...] = ("language models",)
_PIPELINES: tuple[Kind, ...] = ("pipelines",)
_MEDIA: tuple[Kind, ...] = ("images or clips",)
_MODELS, _VISUAL, _ALL = _TEXT + _PIPELINES, _PIPELINES + _MEDIA, _TEXT + _PIPELINES + _MEDIA
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Values:
    wording: str
    read: Callable[[Any], Any]  # gives the value in its one form, or None if it does not fit


def _instance(wording: str, *types: type) -> Values:
    return Values(wording, lambda value: value if isinstance(value, types) else None)


def one_of(choices: Iterable[str]) -> Values:
    names = tuple(choices)
    wording = f"one of {', '.join(names)}" if len(names) > 1 else names[0]
    return Values(wording, lambda value: value if value in names else None)


def _is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and abs(value) < math.inf  # type: ignore[arg-type]


def count_from(least: int) -> Values:
    def read(value: Any) -> int | None:
        return int(value) if _is_number(value, Integral) and least <= value < 2**62 else None

    return Values(f"a whole number, {least} or more", read)


def one_or_more(item: Values) -> Values:
    def read(value: Any) -> list[Any] | None:
        is_list = isinstance(value, list | tuple | range)
        items = [item.read(one) for one in (value if is_list else [value])]
        return items if items and None not in items else None

    return Values(f"{item.wording}, or a list of such", read)


def _read_size(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+) ?[xX\u00d7] ?(\d+)", value)):
        value = [int(side) for side in match.groups()]
    sides = one_or_more(count_from(1)).read(value)
    return tuple(sides) if sides and len(sides) == 2 else None


def _read_range(value: Any) -> tuple[float, ...] | None:
    is_pair = isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_number, value))
    return tuple(value) if is_pair and value[0] < value[1] else None


def _read_dtype(value: Any) -> torch.dtype | None:
    spellings = ((own, (name, own, dtype_name(own))) for name, own in _DTYPES.items())
    return next((own for own, names in spellings if value in names), None)


def _read_path(value: Any) -> str | None:
    if isinstance(value, os.PathLike):  # absolute, as it is no hub id and not `self`
        return str(os.path.abspath(os.path.expanduser(value)))
    return value if isinstance(value, str) else None


def _read_calibration(value: Any) -> Any:
    return value if isinstance(value, Iterable) else _read_path(value)


def _read_device(value: Any) -> str | None:
    return str(value) if re.fullmatch(r"cpu|cuda(:\d+)?", str(value)) else None


LIMIT = Values("a number, 0 or more", lambda x: float(x) if _is_number(x) and x >= 0 else None)
DTYPE = Values("bf16, fp16 or fp32", _read_dtype)
_STRINGS = one_or_more(_instance("a string", str))
_PATH = _instance("a path", str, os.PathLike)
_SWITCH = _instance("true or false", bool)

OPTIONS: dict[str, tuple[tuple[Kind, ...], Values]] = {
    "scheme": (_MODELS, one_of(SCHEMES)),
    "plan": (_MODELS, _instance("a plan or its path", str, os.PathLike, Mapping, Plan)),
    "calibration": (_MODELS, Values("a path, self or none", _read_calibration)),
    "skip": (_MODELS, _STRINGS),
    "include": (_MODELS, _STRINGS),
    "attention": (_MODELS, one_of(ATTENTION_CHOICES)),
    "optimize": (_MODELS, _SWITCH),
    "seeds": (_MODELS, one_or_more(count_from(0))),
    "dtype": (_MODELS, DTYPE),
    "task": (_ALL, one_of(("text", "image", "video"))),
    "device": (_ALL, Values("cpu, cuda or cuda:N", _read_device)),
    "text": (_TEXT, _PATH),
    "tokenizer": (_TEXT, Values("a tokenizer", lambda value: value if callable(value) else None)),
    "max_tokens": (_TEXT, count_from(1)),
    "window": (_TEXT, count_from(SHORTEST)),
    "max_kl": (_TEXT, LIMIT),
    "max_ppl_ratio": (_TEXT, LIMIT),
    "offload": (_PIPELINES, _SWITCH),
    "prompts": (_PIPELINES, _STRINGS),
    "prompt_file": (_PIPELINES, _PATH),
    "size": (_PIPELINES, Values("a width and a height, such as 1024x768", _read_size)),
    "steps": (_PIPELINES, count_from(1)),
    "frames": (_PIPELINES, count_from(1)),
    "options": (_PIPELINES, _instance("a table of the pipeline's arguments", Mapping)),
    "noise_floor": (_PIPELINES, _SWITCH),
    "max_lpips": (_VISUAL, LIMIT),
    "backbone": (_VISUAL, one_of(("alex", "vgg"))),
    "backbone_weights": (_VISUAL, Values("a hub id or a path", _read_path)),
    "full_resolution": (_VISUAL, _SWITCH),
    "value_range": (_MEDIA, Values("the lowest and the highest value", _read_range)),
}


def checked(name: str, value: Any, values: Values) -> Any:
    if (result := values.read(value)) is None:
        if name.startswith("--") and isinstance(value, list) and len(value) == 1:
            value = value[0]  # a repeatable flag that was given once
        raise ValueError(f"{name} is {value!r:.80}, but needs to be {values.wording}")
    return result


def checked_options(given: Mapping[str, Any], spell: Spelling) -> dict[str, Any]:
    """Each value in its one form, without those that are None or switched off."""
    options = {
        name: checked(spell(name), value, OPTIONS[name][1])
        for name, value in given.items()
        if value is not None
    }
    return without_switched_off(options)


def without_switched_off(options: Mapping[str, Any]) -> dict[str, Any]:
    """`optimize` stays, as it is the one switch that is on by default."""
    return {key: one for key, one in options.items() if one is not False or key == "optimize"}


def check_candidate(has_candidate: bool, options: Mapping[str, Any], spell: Spelling) -> None:
    given = ["a candidate"] * has_candidate
    given += [spell(name) for name in ("scheme", "plan") if name in options]
    if not given:
        raise ValueError(f"give a candidate or {spell('scheme')}")
    if len(given) > 1:
        raise ValueError(f"give {given[0]} or {given[1]}, not both")
    for name in ("calibration", "skip", "include", "attention"):
        if name in options and has_candidate:
            raise ValueError(f"{spell(name)} goes with {spell('scheme')}, not with a candidate")
        if name in options and name != "calibration" and "plan" in options:
            raise ValueError(f"{spell(name)} cannot go with a plan; say it in the plan")


def scheme_label(scheme: str | Plan) -> str:
    return scheme.origin if isinstance(scheme, Plan) else scheme


def scheme_setting(scheme: str | Plan) -> dict[str, str]:
    return {"plan" if isinstance(scheme, Plan) else "scheme": scheme_label(scheme)}


def check_kind(kinds: Iterable[Kind], options: Mapping[str, Any], spell: Spelling) -> None:
    """There must be one of `kinds` to which every option applies."""
    possible = list(kinds)
    for name, value in options.items():
        own = task_kinds(value) if name == "task" else OPTIONS[name][0]
        if not set(own).intersection(possible):
            label = f"{spell(name)} {value}" if name == "task" else spell(name)
            raise ValueError(f"{label} is for {' and '.join(own)}, not {' and '.join(possible)}")
        possible = [kind for kind in possible if kind in own]


def task_kinds(task: str | None) -> tuple[Kind, ...]:
    return _ALL if task is None else _TEXT if task == "text" else _VISUAL
