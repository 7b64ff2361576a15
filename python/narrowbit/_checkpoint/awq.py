"""Reads AWQ's int4 format, as AutoAWQ and Quark write it."""

from typing import Any

from narrowbit._checkpoint.coding import (
    Coding,
    Part,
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

METHOD = "awq"


def read(block: dict[str, Any]) -> Reading:
    """A layer is quantized if it has a `qweight`."""
    require("bits", block.get("bits", 4), (4,))
    require(
        "version", str(block.get("version") or block.get("format") or "gemm").lower(), ("gemm",)
    )
    if block.get("backend") == "llm-awq":
        raise CheckpointError("backend 'llm-awq' is not supported")
    require("zero_point", has_zeros := block.get("zero_point", True), (True, False))
    quark = block | read_object("export", block.get("export") or {})
    require("pack_method", pack := quark.get("pack_method", "reorder"), ("reorder", "order"))
    if not has_zeros and "pack_method" not in quark:
        raise CheckpointError("zero_point false is supported only in Quark's exports")
    size = read_group_size("group_size", block.get("group_size", 128))
    weights = Weights("int4", (1, size), not has_zeros)
    signs = [] if has_zeros else [steps.AddToNibbles(8)]

    def coding_of(layer: Layer) -> Coding | None:
        if not layer.tensors.keys() & {"qweight", "scales"}:
            return None
        rows, groups = weights.grid(layer.shape)
        unpack = steps.Unpack(4, rows, interleaved=pack == "reorder")

        def nibbles(name: str, count: int) -> Part:
            part = find_part(layer, name, ("I32",), (count, unpack.words()))
            return part.then(unpack, *signs, steps.Transpose())

        parts = Parts(
            nibbles("qweight", layer.shape[1]),
            find_part(layer, "scales", FLOATS, (groups, rows)).then(steps.Transpose()),
            nibbles("qzeros", groups) if has_zeros or "qzeros" in layer.tensors else None,
            others=zero_bias(layer),
        )
        return assemble(layer, weights, None, parts)

    return Reading(coding_of)
