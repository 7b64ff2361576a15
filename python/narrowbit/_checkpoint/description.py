"""What a format's reader and writer know about a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from narrowbit._checkpoint.files import StoredTensor
from narrowbit._nn.schemes import Scheme


@dataclass(frozen=True)
class Layer:
    """A linear layer as a config can refer to it."""

    # Its path in the model, then its path in the files where transformers renames it.
    names: tuple[str, ...]
    classes: tuple[str, ...] = ("Linear",)
    shape: tuple[int, ...] = field(default=(), compare=False)  # its weight's [N, K]
    # For readers: what the files hold below its path.
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict, compare=False)
    has_bias: bool = field(default=False, compare=False)
    # If it is several projections in one, the outputs of each.
    fused_rows: tuple[int, ...] = field(default=(), compare=False)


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
