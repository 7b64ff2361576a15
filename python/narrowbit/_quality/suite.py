"""Reads a TOML file of cases. All of it is checked before any case runs."""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from narrowbit._parsing import check_version, parse_toml
from narrowbit._quality import options as gate_options
from narrowbit._text_file import MAX_SETTINGS_BYTES, read_verbatim

VERSION = 1
_UNSTATED_VERSION = 1
_NAMES = ("id", "model", "candidate")
_LIMITS = ("limit", "max_kl", "max_lpips")
# To give one of a group replaces all of it.
_GROUPS = (_LIMITS, ("prompts", "prompt_file"), ("scheme", "plan"))
_KEYS = (*_NAMES, "limit", *(name for name in gate_options.OPTIONS if name != "tokenizer"))
_FILES = ("text", "prompt_file", "calibration", "plan")
_FOLDERS_OR_HUB_IDS = ("model", "candidate", "backbone_weights")


@dataclass(frozen=True)
class SuiteCase:
    id: str
    model: str
    candidate: str | None
    options: dict[str, Any]


def is_suite(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".toml"


def spell(key: str) -> str:
    return f"`{key}`"


def read_suite(path: Path, select: Sequence[str], overrides: Mapping[str, Any]) -> list[SuiteCase]:
    """The cases that `select` picks, or all. `overrides` are checked options, and win."""
    content = parse_toml(str(path), read_verbatim(path, MAX_SETTINGS_BYTES))
    with _within(str(path)):
        tables = _tables(content, path.absolute().parent)
        return [_case(_merged(tables[name], overrides)) for name in _selected(list(tables), select)]


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _selected(ids: list[str], patterns: Sequence[str]) -> list[str]:
    """A pattern that finds no case is probably mistyped."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = [name for name in ids if pattern in name or fnmatchcase(name, pattern)]
        if not found:
            raise ValueError(f"{pattern!r} selects none of the cases {', '.join(ids)}")
        chosen.update(found)
    return [name for name in ids if name in chosen or not patterns]


def _tables(content: dict[str, Any], folder: Path) -> dict[str, dict[str, Any]]:
    """Each case's keys with the defaults, by its id."""
    check_version("`version`", content.get("version", _UNSTATED_VERSION), VERSION)
    _check_keys(content, ("version", "defaults", "case"))
    defaults, cases = content.get("defaults", {}), content.get("case")
    if not isinstance(defaults, dict):
        raise ValueError("`defaults` must be one table, headed [defaults]")
    if not (cases and isinstance(cases, list) and all(isinstance(one, dict) for one in cases)):
        raise ValueError("it needs one or more cases, each headed [[case]]")
    with _within("[defaults]"):
        defaults = _checked_table(defaults, _KEYS[1:], folder)
    tables: dict[str, dict[str, Any]] = {}
    for number, own in enumerate(cases, 1):
        with _within(f"case {own['id']!r}" if "id" in own else f"case {number}"):
            table = _merged(defaults, _checked_table(own, _KEYS, folder))
            if missing := [key for key in ("id", "model") if key not in table]:
                raise ValueError(f"`{missing[0]}` is missing")
            if tables.setdefault(table["id"], table) is not table:
                raise ValueError("an earlier case has the same `id`")
    return tables


def _check_keys(table: Iterable[str], known: Sequence[str]) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, 1)
            hint = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(known)}"
            raise ValueError(f"unknown key `{key}`; {hint}")


def _checked_table(table: dict[str, Any], known: Sequence[str], folder: Path) -> dict[str, Any]:
    _check_keys(table, known)
    if len(limits := [key for key in _LIMITS if key in table]) > 1:
        raise ValueError(f"give `{limits[0]}` or `{limits[1]}`, not both")
    checked = {}
    for key, value in table.items():
        if key in (*_NAMES, *_FILES, *_FOLDERS_OR_HUB_IDS):
            if not (isinstance(value, str) and value.strip()):
                raise ValueError(
                    f"`{key}` is {value!r:.80}, but needs to be a string with some text"
                )
            checked[key] = _located(key, value, folder)
        else:
            values = gate_options.LIMIT if key == "limit" else gate_options.OPTIONS[key][1]
            checked[key] = gate_options.checked(spell(key), value, values)
    return checked


def _located(key: str, value: str, folder: Path) -> str | Path:
    if key == "id" or (key == "calibration" and value in ("self", "none")):
        return value
    path = folder / os.path.expanduser(value)
    if key in _FILES:
        return path
    # What only the working folder holds must not be taken from there.
    is_path = value.startswith((".", "~")) or os.path.exists(path) or os.path.exists(value)
    return str(path) if is_path else value


def _merged(*tables: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for table in tables:
        for group in _GROUPS:
            if table.keys() & set(group):
                merged = {key: value for key, value in merged.items() if key not in group}
        if "options" in table:
            table = {**table, "options": {**merged.get("options", {}), **table["options"]}}
        merged |= table
    return gate_options.without_switched_off(merged)


def _case(table: dict[str, Any]) -> SuiteCase:
    options = {key: value for key, value in table.items() if key in gate_options.OPTIONS}
    with _within(f"case {table['id']!r}"):
        gate_options.check_candidate("candidate" in table, options, spell)
        gate_options.check_kind(gate_options.task_kinds(options.get("task")), options, spell)
    if "limit" in table:
        options["limit"] = table["limit"]
    return SuiteCase(table["id"], table["model"], table.get("candidate"), options)
