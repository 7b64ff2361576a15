"""Reads GPTQ's int4 format."""

from typing import Any

from narrowbit._checkpoint.coding import (
    Coding,
    Parts,
    Reading,
    Weights,
    assemble,
    find_part,
    steps,
    zero_bias,
)
from narrowbit._checkpoint.coding.reading import read_group_size, read_object, require
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.files import FLOATS
from narrowbit._checkpoint.problems import CheckpointError

METHOD = "gptq"

# GPTQModel's options that add to the forward pass, or lay the tensors out for one kernel.
_EXTENSIONS = ("adapter", "rotation", "is_marlin_format")


def read(block: dict[str, Any]) -> Reading:
    """A layer is quantized if it has a `qweight`."""
    require("bits", block.get("bits"), (4,))
    version = str(block.get("checkpoint_format") or block.get("format") or "gptq").lower()
    require("checkpoint_format", version, ("gptq", "gptq_v2"))
    require("sym", symmetric := block.get("sym", True), (True, False))
    for key in filter(block.get, _EXTENSIONS):
        raise CheckpointError(f"{key} is not supported")
    for pattern in read_object("dynamic", block.get("dynamic") or {}):
        if not pattern.startswith("-:"):  # those only name float layers
            raise CheckpointError(f"dynamic has options for {pattern!r}, which is not supported")
    size = read_group_size("group_size", block.get("group_size", 128))
    weights = Weights("int4", (1, size), bool(symmetric))
    # The first version stores each zero point less 1.
    correction = [steps.AddToNibbles(1)] if version == "gptq" else []

    def coding_of(layer: Layer) -> Coding | None:
        if not layer.tensors.keys() & {"qweight", "scales"}:
            return None
        rows, groups = weights.grid(layer.shape)
        along_row, along_column = steps.Unpack(4, layer.shape[1]), steps.Unpack(4, rows)
        codes = find_part(layer, "qweight", ("I32",), (along_row.words(), rows))
        zeros = find_part(layer, "qzeros", ("I32",), (groups, along_column.words()))
        order = find_part(layer, "g_idx", ("I32", "I64"), layer.shape[1:])
        parts = Parts(
            codes.then(steps.Transpose(), along_row),
            find_part(layer, "scales", FLOATS, (groups, rows)).then(steps.Transpose()),
            zeros.then(along_column, *correction, steps.Transpose()),
            order if order.stored_as or block.get("desc_act") else None,
            others=zero_bias(layer),
        )
        return assemble(layer, weights, None, parts)

    return Reading(coding_of)
