"""The files that hold a pipeline's prompts, or the calls that calibrate it."""

import json
import os
from collections.abc import Iterable
from typing import Any

from narrowbit._parsing import check_version, parse_json

VERSION = 1
Call = str | dict[str, Any]  # a prompt, or the pipeline's keywords

# Their quotes, brackets and headings would become part of the prompts.
_STRUCTURED = (".csv", ".json", ".jsonl", ".toml", ".tsv", ".yaml", ".yml")


def prompt_lines(name: str, text: str) -> list[str]:
    if (suffix := os.path.splitext(name)[1].lower()) in _STRUCTURED:
        raise ValueError(
            f"{name} is a {suffix} file, but needs to be plain text (.txt) "
            "with a prompt on each line"
        )
    return [line for line in map(str.strip, text.split("\n")) if line]


def calls_in(name: str, text: str) -> list[Call]:
    """A prompt on each line or, if the file's `name` ends in .jsonl, an object of keywords."""
    if not name.lower().endswith(".jsonl"):
        return [*prompt_lines(name, text)]
    calls: list[Call] = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        where = f"{name}, line {number}"
        call = parse_json(where, line) if line else None
        if isinstance(call, dict) and "version" in call:  # on any line, as files get joined
            check_version(f"{where}: version", call["version"], VERSION)
            if len(call) > 1:
                raise ValueError(f"{where}: version needs a line of its own")
        elif isinstance(call, dict) and call:
            calls.append(call)
        elif line:
            raise ValueError(f"{where} must be a JSON object of the pipeline's keywords")
    if not calls:
        raise ValueError(f"{name} holds no call")
    return calls


def as_jsonl(calls: Iterable[Call]) -> str | None:
    """The text that `calls_in` reads. None if a call holds more than JSON can, such as a tensor."""
    objects = [{"prompt": call} if isinstance(call, str) else call for call in calls]
    try:
        return "".join(f"{json.dumps(one)}\n" for one in [{"version": VERSION}, *objects])
    except TypeError:
        return None
