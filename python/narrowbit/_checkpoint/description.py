"""What a format's reader and writer know about a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from narrowbit._nn.schemes import Scheme

if TYPE_CHECKING:
    from narrowbit._checkpoint.files import StoredTensor


class CheckpointError(ValueError):
    """A checkpoint is damaged, or asks for something that narrowbit cannot do."""


@dataclass(frozen=True)
class Layer:
    """A linear layer as a config can refer to it."""

    # Its path in the model, then its path in the files where transformers renames it.
    names: tuple[str, ...]
    classes: tuple[str, ...] = ("Linear",)
    # For readers: its weight's [N, K], and what the files hold below its path.
    shape: tuple[int, ...] = field(default=(), compare=False)
    tensors: Mapping[str, "StoredTensor"] = field(default_factory=dict, compare=False)


@dataclass
class Layout:
    """Which parts of a model are quantized, and how."""

    dtype: torch.dtype
    quantized: dict[Layer, Scheme] = field(default_factory=dict)
    float_layers: list[Layer] = field(default_factory=list)
    # Stacked experts, which other loaders would otherwise take for quantized linear layers.
    float_experts: list[Layer] = field(default_factory=list)
    # Set for a bare base model, whose files also load below a task head, under this prefix.
    optional_prefix: str = ""
    has_conv1d: bool = False


# Gives a layer's scheme, or None for one that stays float.
SchemeLookup = Callable[[Layer], Scheme | None]
