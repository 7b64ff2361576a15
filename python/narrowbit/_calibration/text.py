"""Calibration windows from a text."""

from typing import Any

import torch
from torch import Tensor

WINDOWS = 16
WINDOW_TOKENS = 512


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
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if not ids or text.isspace():
        raise ValueError("text_windows: `text` is blank, but calibration needs some tokens")
    before, after = special_tokens(tokenizer)
    length = context_length(model, min(length, getattr(tokenizer, "model_max_length", length)))
    span = min(max(length - len(before) - len(after), 1), len(ids))
    count = min(windows, len(ids) // span)
    stride = len(ids) // count
    offset = min(stride // 2, stride - span) if between else 0
    starts = (index * stride + offset for index in range(count))
    return [torch.tensor([before + ids[start : start + span] + after]) for start in starts]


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
