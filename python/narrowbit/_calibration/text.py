"""Calibration windows from a text."""

from typing import Any

import torch
from torch import Tensor

WINDOWS = 16
WINDOW_TOKENS = 512
_LONG_TEXT = 2**19  # characters. Encoding takes some 250 bytes of memory for each
_LONGEST_WORD = 100
# Cutting a text short may change its last few tokens.
_SPARE_TOKENS = 64


def text_windows(
    tokenizer: Any,
    text: str,
    *,
    windows: int = WINDOWS,
    length: int = WINDOW_TOKENS,
    model: object = None,
    between: bool = False,
) -> list[Tensor]:
    """Token ids [1, length] from evenly spaced places in `text`, each with the special tokens.

    A short text gives fewer windows, or a single shorter one. The context of the tokenizer, and
    of `model` if given, caps `length`. The windows `between` those overlap them only in a text
    that is too short for both.
    """
    if not isinstance(text, str):
        raise TypeError(f"text_windows: `text` is a {type(text).__name__}, but needs to be a str")
    for name, count in (("windows", windows), ("length", length)):
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"text_windows: `{name}` is {count!r}, but needs to be 1 or more")
    before, after = special_tokens(tokenizer)
    length = context_length(model, min(length, getattr(tokenizer, "model_max_length", length)))
    span = max(length - len(before) - len(after), 1)
    rows = _by_characters(tokenizer, text, windows, span, between)
    rows = rows or _by_tokens(encode(tokenizer, text), windows, span, between)
    if not rows or text.isspace():
        raise ValueError("text_windows: `text` is blank, but calibration needs some tokens")
    return [torch.tensor([before + ids + after]) for ids in rows]


def _by_tokens(ids: list[int], windows: int, span: int, between: bool) -> list[list[int]]:
    if not ids:
        return []
    span = min(span, len(ids))
    count = min(windows, len(ids) // span)
    stride = len(ids) // count
    offset = min(stride // 2, stride - span) if between else 0
    return [ids[start : start + span] for start in range(offset, count * stride, stride)]


def _by_characters(
    tokenizer: Any, text: str, windows: int, span: int, between: bool
) -> list[list[int]]:
    """Encodes only the windows of a long text. Empty if some place has too few tokens for one."""
    if len(text) <= _LONG_TEXT:
        return []
    share, rows = len(text) // (2 * windows), []
    for start in range(share if between else 0, 2 * windows * share, max(2 * share, 1)):
        word = max(text.find(" ", start, start + _LONGEST_WORD), start) if start else 0
        rows.append(first_tokens(tokenizer, text[word : start + share], span))
    return rows if all(len(ids) == span for ids in rows) else []


def first_tokens(tokenizer: Any, text: str, count: int) -> list[int]:
    """A tokenizer takes far more time and memory than the text, so it is given only the start."""
    wanted = count + _SPARE_TOKENS
    characters = 5 * wanted
    while True:
        ids = encode(tokenizer, text[:characters])
        if len(ids) >= wanted or characters >= len(text):
            return ids[:count]
        characters *= 2


def encode(tokenizer: Any, text: str) -> list[int]:
    ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return ids


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    plain = tokenizer("a", add_special_tokens=False)["input_ids"]
    full = tokenizer("a")["input_ids"]
    for start in range(len(full)):
        if full[start : start + len(plain)] == plain:
            return full[:start], full[start + len(plain) :]
    return [], []


def context_length(model: object, wanted: int) -> int:
    """`wanted`, or as many positions as the model has if that is fewer."""
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "get_text_config"):
        config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    return min(wanted, positions) if isinstance(positions, int) and positions > 0 else wanted
