"""Parses JSON and TOML within limits, so that what comes out can be copied, compared and shown."""

import json
import math
import re
import reprlib
import tomllib
import warnings
from functools import partial
from typing import Any

MAX_DEPTH = 32  # the deepest that we know of, Quark's stages in a config, is 6
MAX_DIGITS = 100  # a tokenizer without a longest input writes 31
_TOO_LARGE = 10**MAX_DIGITS
# tomllib takes quadratic time and memory for such a key.
_DEEP_TOML_KEY = re.compile(rf"(?<![\w.\"'-])(?:[\w\"'-]++\.){{{MAX_DEPTH + 1}}}")

_abridger = reprlib.Repr()
_abridger.maxstring = _abridger.maxother = 200
shown = _abridger.repr


def parse_json(where: str, text: str, *, is_foreign: bool = False) -> Any:
    """In a file that `is_foreign`, what its other readers take only warns: NaN, or a key twice."""
    doubts: list[str] = []
    try:
        content = json.loads(text, object_pairs_hook=partial(_noting_repeats, doubts, is_foreign))
    except RecursionError:
        raise _too_deep(where) from None
    except json.JSONDecodeError as error:
        rest = text[error.pos : error.pos + 30].partition("\n")[0]
        place = f", at {rest!r}" if rest else ", where it ends" if error.pos >= len(text) else ""
        position = f"line {error.lineno} column" if "\n" in text else "column"
        raise ValueError(
            f"{where} is not valid JSON: {error.msg}: {position} {error.colno}{place}"
        ) from None
    except ValueError:  # Python's own limit on digits
        raise _too_large(where) from None
    doubts += _nans(where, content)
    if doubts and not is_foreign:
        raise ValueError(f"{where}: {doubts[0]}")
    if doubts:
        warnings.warn(f"{where}: {doubts[0]}", stacklevel=1)
    return content


def parse_toml(where: str, text: str) -> dict[str, Any]:
    if _DEEP_TOML_KEY.search(text):
        raise _too_deep(where)
    try:
        content = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(where) from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{where} is not valid TOML: {error}{_toml_line(text, error)}") from None
    except ValueError:
        raise _too_large(where) from None
    if nans := _nans(where, content):
        raise ValueError(f"{where}: {nans[0]}")
    return content


def check_version(subject: str, version: object, newest: int) -> None:
    """For narrowbit's own formats. Check it first, as another version may have other keys."""
    if type(version) is not int or version < 1:
        raise ValueError(f"{subject} is {shown(version)}, but needs to be the number {newest}")
    if version > newest:
        raise ValueError(
            f"{subject} is {version}, but this narrowbit reads only {newest}; upgrade narrowbit"
        )


def _noting_repeats(
    repeats: list[str], is_foreign: bool, pairs: list[tuple[str, Any]]
) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and not (is_foreign and content[key] == value):
            old, new = shown(content[key]), shown(value)
            outcome = "; the last is used" if is_foreign else ""
            repeats.append(f"key {shown(key)} comes twice, as {old} and {new}{outcome}")
        content[key] = value
    return content


def _toml_line(text: str, error: Exception) -> str:
    found = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    return f", in {shown(line)}" if line else ""


def _nans(where: str, value: object, name: str = "a value", depth: int = 0) -> list[str]:
    """Names each NaN. On its way it refuses deep nesting and long numbers."""
    if isinstance(value, dict | list):
        if depth >= MAX_DEPTH:
            raise _too_deep(where)
        items = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        return [nan for key, item in items for nan in _nans(where, item, key, depth + 1)]
    if isinstance(value, int) and abs(value) >= _TOO_LARGE:
        raise _too_large(where)
    return [f"`{name:.200}` is nan"] if isinstance(value, float) and math.isnan(value) else []


def _too_deep(where: str) -> ValueError:
    return ValueError(f"{where} is nested too deeply; the limit is {MAX_DEPTH} levels")


def _too_large(where: str) -> ValueError:
    return ValueError(f"{where} holds a number of more than {MAX_DIGITS} digits")
