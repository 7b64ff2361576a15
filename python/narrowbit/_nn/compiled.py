"""Sees through torch.compile's wrapper."""

from typing import Any

from torch import nn


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model) if isinstance(model, nn.Module) else model
