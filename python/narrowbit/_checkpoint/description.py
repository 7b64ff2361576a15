"""What a format's reader and writer know about a model."""

from collections.abc import Callable
from dataclasses import dataclass, field

from narrowbit._nn.schemes import Scheme

# Every format's tensors end up under the names of QuantizedLinear's state dict.
SCALE_NAMES = ("weight_scale", "input_scale")


class CheckpointError(ValueError):
    """A checkpoint is damaged, or asks for something that narrowbit cannot do."""


@dataclass(frozen=True)
class Layer:
    """A linear layer as a config can refer to it."""

    # Its path in the model, then its path in the files where transformers renames it.
    names: tuple[str, ...]
    classes: tuple[str, ...] = ("Linear",)


@dataclass
class Layout:
    """Which parts of a model are quantized, and how."""

    quantized: dict[Layer, Scheme] = field(default_factory=dict)
    float_layers: list[Layer] = field(default_factory=list)
    # Stacked experts, which other loaders would otherwise take for quantized linear layers.
    float_experts: list[Layer] = field(default_factory=list)
    # Set for a bare base model, whose files also load below a task head, under this prefix.
    optional_prefix: str = ""
    has_conv1d: bool = False


# Gives a layer's scheme, or None for one that stays float.
SchemeLookup = Callable[[Layer], Scheme | None]
