"""The table of checkpoint formats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from narrowbit._checkpoint import compressed_tensors
from narrowbit._checkpoint.description import CheckpointError, Layout, SchemeLookup


@dataclass(frozen=True)
class Format:
    """Translates the `quantization_config` block of config.json, in both directions."""

    read: Callable[[dict[str, Any]], SchemeLookup]
    write: Callable[[Layout], dict[str, Any]]


# By the block's `quant_method`.
FORMATS = {
    compressed_tensors.METHOD: Format(compressed_tensors.read, compressed_tensors.write),
}
DEFAULT_FORMAT = compressed_tensors.METHOD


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
