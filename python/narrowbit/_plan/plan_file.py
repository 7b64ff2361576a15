"""A plan's JSON: read strictly, since people edit it, and written with one rule on a line."""

import difflib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from narrowbit._file_names import PLAN_FILE
from narrowbit._parsing import parse_json, shown
from narrowbit._text_file import MAX_SETTINGS_BYTES, read_verbatim


def file_at(path: str | os.PathLike[str]) -> Path:
    """A folder stands for the plan in it."""
    if not os.fspath(path):
        raise ValueError("the plan file's name is empty")
    found = Path(os.path.expanduser(path))
    return found / PLAN_FILE if found.is_dir() else found


def read_json(file: Path) -> object:
    if not file.exists():
        raise FileNotFoundError(f"plan file {str(file)!r} does not exist")
    return parse_json(str(file), read_verbatim(file, MAX_SETTINGS_BYTES))


def as_text(content: Mapping[str, Any]) -> str:
    fields = ",\n".join(f'  "{key}": {_spelled(value)}' for key, value in content.items())
    return f"{{\n{fields}\n}}\n"


def _spelled(value: object) -> str:
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
    return json.dumps(value)


def checked_object(
    where: str, value: object, required: Sequence[str], optional: Sequence[str] = ()
) -> Mapping[str, Any]:
    known = [*required, *optional]
    if not isinstance(value, Mapping):
        raise ValueError(
            f"{where} is {shown(value)}, but needs to be an object with {' and '.join(required)}"
        )
    for key in value:
        if key not in known:
            near = difflib.get_close_matches(str(key)[:100].lower(), known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"it takes {', '.join(known)}"
            raise ValueError(f"{where} has the unknown key {shown(key)}; {hint}")
    for key in required:
        if key not in value:
            raise ValueError(f"{where} lacks {key!r}")
    return value


def checked_list(where: str, value: object) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{where} is {shown(value)}, but needs to be a list")
    return value
