"""The table of checkpoint formats."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from narrowbit._checkpoint import awq, bitsandbytes, compressed_tensors, fp8, gptq, quark
from narrowbit._checkpoint.coding import Coding, Reading, is_writable
from narrowbit._checkpoint.description import Layer, Layout
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._nn import Scheme
from narrowbit.compat._quant_state import QUANT_TYPES

# By the `quant_method` of the `quantization_config` block of config.json.
READERS: dict[str, Callable[[dict[str, Any]], Reading]] = {
    format.METHOD: format.read
    for format in (compressed_tensors, bitsandbytes, quark, fp8, gptq, awq)
}


@dataclass(frozen=True)
class Writer:
    holds: Callable[[Scheme], bool]
    write: Callable[[Layout], dict[str, Any]]
    coding: Callable[[Layer, Scheme], Coding]


# A model is saved in the first that holds all its schemes.
WRITERS = {
    compressed_tensors.METHOD: Writer(
        is_writable,
        compressed_tensors.write,
        compressed_tensors.coding,
    ),
    bitsandbytes.METHOD: Writer(
        lambda scheme: scheme.packing in QUANT_TYPES, bitsandbytes.write, bitsandbytes.coding
    ),
    quark.METHOD: Writer(quark.holds, quark.write, quark.coding),
}


def choose_writer(
    schemes: Iterable[Scheme], requested: str | None, preferred: str | None = None
) -> Writer:
    if requested is not None and requested not in WRITERS:
        raise CheckpointError(
            f"save: format is {requested!r}, but needs to be one of {', '.join(WRITERS)}"
        )
    schemes = set(schemes)
    able = [name for name, writer in WRITERS.items() if all(map(writer.holds, schemes))]
    used = " and ".join(sorted({scheme.name for scheme in schemes}))
    if as_loaded := sorted(
        s.name for s in schemes if not any(w.holds(s) for w in WRITERS.values())
    ):
        raise CheckpointError(
            f"save: model has {as_loaded[0]} layers, so it can be saved only as it was loaded: "
            "in the same format, and with the same layers quantized"
        )
    if not able:
        raise CheckpointError(f"save: model has {used} layers, which no format holds together")
    if requested is not None and requested not in able:
        raise CheckpointError(
            f"save: format is {requested!r}, but needs to be {' or '.join(able)} for {used}"
        )
    return WRITERS[requested or (preferred if preferred in able else able[0])]


def read_block(block: object, file: object) -> Reading:
    """Reads a `quantization_config` block. `file` is where it came from, for errors."""
    try:
        if not isinstance(block, dict):
            raise CheckpointError(f"is {block!r}, but needs to be an object")
        method = block.get("quant_method")
        if not isinstance(method, str) or method not in READERS:
            raise CheckpointError(
                f"quant_method {method!r} is not supported; narrowbit reads {', '.join(READERS)}"
            )
        return READERS[method](block)
    except CheckpointError as error:
        raise CheckpointError(f"{file}: quantization_config: {error}") from None
