"""What a format's reader makes of a config block, and the checks that readers share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from narrowbit._checkpoint.coding.parts import Coding
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.problems import CheckpointError


@dataclass(frozen=True)
class Unapplied:
    """A quantization that narrowbit leaves out, which only makes the model more precise."""

    what: str
    tensors: str  # a regex for the ends of the names of those that serve it


_PARAMETERS = r"(global_scale|scale|zero_point)(_2)?"
_QUANTIZER = r"quantizer(\.\d)?\.(scale|zero_point)"
INPUTS = rf"input_({_PARAMETERS}|{_QUANTIZER})"
OUTPUTS = Unapplied("quantization of outputs", rf"output_({_PARAMETERS}|{_QUANTIZER})")
KV_CACHE = Unapplied(
    "quantization of the KV cache",
    rf"(k|v|kv)_{_PARAMETERS}|(k|v|qkv)_proj\.{OUTPUTS.tensors}",
)


@dataclass(frozen=True)
class Reading:
    coding_of: Callable[[Layer], Coding | None]  # None for a layer that stays float
    unapplied: tuple[Unapplied, ...] = ()
    undeclared: tuple[Unapplied, ...] = ()  # of which only the tensors tell


def require(key: str, value: object, supported: tuple[object, ...]) -> None:
    # To Python, true is 1.
    if not any(value == own and (type(value) is bool) == (type(own) is bool) for own in supported):
        choices = ", ".join(map(str, supported))
        raise CheckpointError(f"{key} {value!r} is not supported; narrowbit reads {choices}")


def read_object(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise CheckpointError(f"{key} is {value!r}, but needs to be an object")
    return value


def read_group_size(key: str, size: object) -> int:
    """Returns 0 for -1, which stands for the whole row."""
    if type(size) is not int or not (size == -1 or (size > 0 and size % 16 == 0)):
        raise CheckpointError(
            f"{key} {size!r} is not supported; narrowbit reads -1 and multiples of 16"
        )
    return max(size, 0)


def read_block_size(key: str, size: object) -> tuple[int, int]:
    is_pair = isinstance(size, list | tuple) and [*map(type, size)] == [int, int]
    if not (isinstance(size, list | tuple) and is_pair and min(size) > 0):
        raise CheckpointError(f"{key} is {size!r}, but needs to be two sizes")
    return size[0], read_group_size(f"{key}[1]", size[1])


def read_patterns(key: str, patterns: object) -> list[str]:
    """Names, of which those that start with `re:` are regexes."""
    if not isinstance(patterns, list) or not all(isinstance(p, str) for p in patterns):
        raise CheckpointError(f"{key} is {patterns!r}, but needs to be a list of names")
    for pattern in patterns:
        if pattern.startswith("re:"):
            try:
                re.compile(pattern[3:])
            except re.error as error:
                raise CheckpointError(f"{key} has a broken regex {pattern!r}: {error}") from None
    return patterns
