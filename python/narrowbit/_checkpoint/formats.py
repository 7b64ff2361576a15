"""The table of checkpoint formats."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowbit._checkpoint import bitsandbytes, compressed_tensors
from narrowbit._checkpoint.description import CheckpointError, Layer, Layout, SchemeLookup
from narrowbit._checkpoint.files import StoredTensor
from narrowbit._nn import QuantizedLinear, Scheme
from narrowbit.compat._quant_state import QUANT_TYPES
from narrowbit.ops._four_bit import FourBitFormat

# From a layer, its tensors but for codes and bias, and the model's dtype, to what is stored.
ToFiles = Callable[[QuantizedLinear, Mapping[str, Tensor], torch.dtype], dict[str, Tensor]]


@dataclass(frozen=True)
class Format:
    """Translates the `quantization_config` block of config.json, in both directions.

    It translates each layer's tensors too, unless they are those of `QuantizedLinear`.
    """

    packings: tuple[FourBitFormat | None, ...]  # of the schemes that it holds
    read: Callable[[dict[str, Any]], SchemeLookup]
    write: Callable[[Layout], dict[str, Any]]
    to_layer: Callable[[Layer, Scheme], dict[str, StoredTensor]] | None = None
    to_files: ToFiles | None = None


# By the block's `quant_method`. A model is saved in the first that holds all its schemes.
FORMATS = {
    compressed_tensors.METHOD: Format(
        (None, "int4"), compressed_tensors.read, compressed_tensors.write
    ),
    bitsandbytes.METHOD: Format(
        QUANT_TYPES,
        bitsandbytes.read,
        bitsandbytes.write,
        bitsandbytes.to_layer,
        bitsandbytes.to_files,
    ),
}


def choose_format(layers: Iterable[QuantizedLinear], requested: str | None) -> Format:
    if requested is not None and requested not in FORMATS:
        raise CheckpointError(
            f"save: format is {requested!r}, but must be one of {', '.join(FORMATS)}"
        )
    schemes = {layer.scheme.packing: layer.scheme.name for layer in layers}
    able = [name for name, format in FORMATS.items() if schemes.keys() <= set(format.packings)]
    used = " and ".join(sorted(schemes.values()))
    if not able:
        raise CheckpointError(f"save: model has {used} layers, which no format holds together")
    if requested is not None and requested not in able:
        raise CheckpointError(f"save: format is {requested!r}, but must be {able[0]} for {used}")
    return FORMATS[requested or able[0]]


def read_block(block: object, file: object) -> SchemeLookup:
    """Reads a `quantization_config` block. `file` is where it came from, for errors."""
    try:
        if not isinstance(block, dict):
            raise CheckpointError(f"is {block!r}, but must be an object")
        method = block.get("quant_method")
        if not isinstance(method, str) or method not in FORMATS:
            raise CheckpointError(
                f"quant_method {method!r} is not supported; narrowbit reads {', '.join(FORMATS)}"
            )
        return FORMATS[method].read(block)
    except CheckpointError as error:
        raise CheckpointError(f"{file}: quantization_config: {error}") from None
