"""Gives our attention to single modules of a transformers model.

A module finds its attention function by a name in the config that it shares with its model. A
switched one sees another name there. The model's masks and its other modules stay as they were.
"""

import functools
import inspect
from typing import Any

IMPLEMENTATION = "narrowbit"
# Those whose masks our function reads. Flash and flex attention have masks of other kinds.
_READABLE = ("sdpa", "eager", IMPLEMENTATION)


class _ConfigView:
    """Names our attention, until the model is given another implementation than `beside`."""

    def __init__(self, shared: Any, beside: str) -> None:
        vars(self).update(shared=shared, beside=beside)

    @property
    def _attn_implementation(self) -> Any:
        current = self.shared._attn_implementation
        return IMPLEMENTATION if current == self.beside else current

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or a copy would be one of the config
            raise AttributeError(name)
        return getattr(self.shared, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.shared, name, value)


def is_attention(module: Any) -> bool:
    config = getattr(module, "config", None)
    return hasattr(config, "_attn_implementation") and _looks_attention_up(module.__class__)


def is_switched(module: Any) -> bool:
    return bool(module.config._attn_implementation == IMPLEMENTATION)


def why_unsupported(module: Any) -> str | None:
    name = module.config._attn_implementation
    if name in _READABLE:
        return None
    return f'it uses {name!r}; load the model with attn_implementation="sdpa"'


def switch(module: Any) -> None:
    shared = module.config.shared if isinstance(module.config, _ConfigView) else module.config
    module.config = _ConfigView(shared, shared._attn_implementation)


@functools.cache
def _looks_attention_up(kind: type) -> bool:
    methods = (inspect.unwrap(own) for _, own in inspect.getmembers(kind, inspect.isfunction))
    codes = (own.__code__ for own in methods if inspect.isfunction(own))
    return any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)
