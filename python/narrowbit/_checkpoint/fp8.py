"""Reads `quant_method: "fp8"`, which transformers, vLLM and Quark each write in their own way."""

from typing import Any

from narrowbit._checkpoint.coding import (
    CHANNEL,
    TENSOR,
    Coding,
    Inputs,
    Parts,
    Reading,
    Unapplied,
    Weights,
    assemble,
    find_part,
    grid_shapes,
    reading,
    steps,
)
from narrowbit._checkpoint.coding.reading import read_block_size, require
from narrowbit._checkpoint.coding.specs import BLOCK, Span
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.files import FLOATS
from narrowbit._nn.schemes import Activations

METHOD = "fp8"

_SCALES = ("weight_scale", "weight_scale_inv", "scale")  # despite its name, the second multiplies
_INPUT_SCALES = ("input_scale", "activation_scale")
_EXPONENTS = ("F8_E8M0", "U8")


def read(block: dict[str, Any]) -> Reading:
    """The skip lists are matched differently by each loader, so the tensors decide."""
    inputs = block.get("activation_scheme", "dynamic")
    require("activation_scheme", inputs, ("dynamic", "static", None))
    require("fmt", block.get("fmt") or "e4m3", ("e4m3",))
    require("scale_fmt", scale_format := block.get("scale_fmt") or "float", ("float", "ue8m0"))
    declared = None
    if block.get("weight_block_size") is not None:
        declared = read_block_size("weight_block_size", block["weight_block_size"])

    unapplied = [reading.KV_CACHE] if block.get("kv_cache_scheme") else []
    if inputs is not None and declared not in (None, BLOCK):
        what = f"quantization of inputs to weights in blocks of {list(declared)}"
        unapplied.append(Unapplied(what, "|".join(_INPUT_SCALES)))
        inputs = None
    elif inputs == "dynamic" and scale_format == "ue8m0":
        unapplied.append(Unapplied("rounding of the inputs' scales to powers of two", "(?!)"))

    def coding_of(layer: Layer) -> Coding | None:
        codes = find_part(layer, "weight", ("F8_E4M3",), layer.shape)
        if codes.stored_as != "F8_E4M3" and not layer.tensors.keys() & _SCALES:
            return None
        weights = Weights("fp8", declared or _stored_span(layer))
        shapes = grid_shapes(layer, weights)
        scales = find_part(layer, _SCALES, FLOATS, *shapes)
        if scales.stored_as in _EXPONENTS and scale_format == "ue8m0":
            scales = find_part(layer, _SCALES, _EXPONENTS, *shapes).then(steps.PowersOfTwo())
        input_scale = find_part(layer, _INPUT_SCALES, FLOATS, (), (1,))
        parts = Parts(codes, scales, input_scale=input_scale)
        if inputs is None:
            return assemble(layer, weights, None, parts)
        dynamic: Activations = "group" if weights.span == BLOCK else "token"
        activations: Activations = "static" if inputs == "static" else dynamic
        return assemble(layer, weights, Inputs("fp8", activations), parts)

    return Reading(coding_of, tuple(unapplied), (reading.KV_CACHE, reading.OUTPUTS))


def _stored_span(layer: Layer) -> Span:
    """Without a block size, transformers assumes blocks and vLLM one scale."""
    stored = next((layer.tensors[name].shape for name in _SCALES if name in layer.tensors), ())
    spans = (BLOCK, TENSOR, CHANNEL)
    return next((s for s in spans if stored in grid_shapes(layer, Weights("fp8", s))), TENSOR)
