"""A hash of calibration inputs, which tells whether a plan is replayed on its own data."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from narrowbit._calibration.inputs import Batch


def digesting(batches: Iterable[Batch], digest: Any) -> Iterator[Batch]:
    """Passes the batches on, and adds each to `digest` before it has run."""
    for batch in batches:
        add_to_digest(digest, (batch.args, batch.kwargs))
        yield batch


def add_to_digest(digest: Any, value: object) -> None:
    """An object of an unknown kind, such as a callback, counts only by its type."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if hasattr(value, "__array_interface__"):  # a PIL image has one too
        array = np.asarray(value)
        value = str(array.dtype), array.shape, array.tobytes()
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, Tensor):
        digest.update(f"{value.dtype}{list(value.shape)}".encode())
        dense = value.detach().cpu().flatten().contiguous()
        digest.update(dense.view(torch.uint8).numpy() if dense.numel() else b"")
    elif isinstance(value, list | tuple):
        digest.update(f"[{len(value)}]".encode())
        for item in value:
            add_to_digest(digest, item)
    elif isinstance(value, bytes):
        digest.update(f"b{len(value)}".encode() + value)
    elif isinstance(value, str | int | float | None):
        digest.update(ascii(value).encode())
    else:
        digest.update(type(value).__name__.encode())
