"""Reads one layer's entry of the config."""

import itertools
from dataclasses import replace
from typing import Any

from narrowbit._checkpoint.coding import CHANNEL, TENSOR, Inputs, Weights, reading
from narrowbit._checkpoint.coding.reading import (
    Unapplied,
    read_block_size,
    read_group_size,
    read_object,
    require,
)
from narrowbit._checkpoint.coding.specs import Element, Span
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._checkpoint.quark.tensors import Spelling
from narrowbit._nn.schemes import E2M1_SCHEMES, Activations
from narrowbit.ops._arguments import BLOCK_SIZE

_ELEMENTS: dict[str, Element] = {
    "int8": "int8",
    "uint8": "int8",
    "fp8_e4m3": "fp8",
    "int4": "int4",
    "uint4": "int4",
}
_OLD_KEYS = {"dynamic": "is_dynamic", "axis": "ch_axis"}
_SWITCHES = ("is_dynamic", "symmetric", "is_scale_quant")
_FLOAT_SCALES = (None, "float", "float32", "float16", "bfloat16")

Spec = dict[str, Any]


def read_entry(entry: object, unapplied: list[Unapplied]) -> Spelling | None:
    """Returns None if the weight stays float. Adds to `unapplied`."""
    entry = read_object("the entry", entry)
    if entry.get("bias") is not None:
        raise CheckpointError("a quantized bias is not supported")
    stages = _stages("weight", entry.get("weight"))
    spelling = _read_weights(stages) if stages else None
    if not (stages := _stages("input_tensors", entry.get("input_tensors"))):
        return spelling
    inputs = _read_inputs(stages[0]) if len(stages) == 1 else None
    if spelling is not None and inputs is not None and spelling.weights.takes(inputs):
        return replace(spelling, inputs=inputs, unsigned_inputs=stages[0]["dtype"] == "uint8")
    what = f"{stages[0].get('dtype')} quantization of inputs {stages[0].get('qscheme')}"
    weights = spelling.weights.element if spelling else "float"
    unapplied.append(Unapplied(f"{what} to {weights} weights", reading.INPUTS))
    return spelling


def _stages(role: str, given: object) -> list[Spec]:
    listed = given if isinstance(given, list) else [] if given is None else [given]
    specs = [read_object(role, spec) for spec in listed]
    specs = [{new: spec.get(old) for old, new in _OLD_KEYS.items()} | spec for spec in specs]
    for spec, key in itertools.product(specs, _SWITCHES):
        if spec.get(key) is not None:  # "false" would count as true
            require(f"{role}.{key}", spec[key], (True, False))
    return specs


def _read_weights(stages: list[Spec]) -> Spelling:
    if stages[0].get("dtype") == "fp4":
        return Spelling(_read_e2m1(stages[0], stages[1:]))
    read = [_read_stage(spec) for spec in stages]
    if len(read) == 1 and not stages[0].get("is_scale_quant"):
        return read[0]
    kinds = [(stage.weights.element, stage.weights.span, stage.per_group) for stage in read]
    is_w4a8 = kinds == [("fp8", TENSOR, False), ("int4", CHANNEL, False)]
    if is_w4a8 and not any(spec.get("is_scale_quant") for spec in stages):
        return replace(read[1], two_stages=True)
    listed = ", then ".join(f"{spec['dtype']} {spec['qscheme']}" for spec in stages)
    raise CheckpointError(f"weight in stages ({listed}) is not supported")


def _read_e2m1(spec: Spec, later: list[Spec]) -> Weights:
    """MXFP4's scales are powers of two. NVFP4's are quantized by a second stage."""
    require("weight.is_dynamic", spec["is_dynamic"] or False, (False,))
    require("fp4 weight.qscheme", spec.get("qscheme"), ("per_group",))
    require("per_group weight.ch_axis", spec["ch_axis"], (1, -1))
    if not later:
        require("fp4 weight.scale_format", spec.get("scale_format"), ("e8m0",))
    elif len(later) > 1 or not later[0].get("is_scale_quant"):
        raise CheckpointError(
            "fp4 weight with more stages than one for its scales is not supported"
        )
    else:
        require("fp4 weight.scale_format", spec.get("scale_format") or "float32", ("float32",))
        require("the dtype of fp4's scales", later[0].get("dtype"), ("fp8_e4m3",))
        require("the qscheme of fp4's scales", later[0].get("qscheme"), ("per_tensor",))
        require("weight.is_dynamic", later[0]["is_dynamic"] or False, (False,))
    element: Element = "nvfp4" if later else "mxfp4"
    size = E2M1_SCHEMES[element].group_size
    require(f"{element} weight.group_size", spec.get("group_size"), (size,))
    return Weights(element, (1, size))


def _read_stage(spec: Spec) -> Spelling:
    require("weight.dtype", spec.get("dtype"), (*_ELEMENTS, "fp4"))
    if spec["dtype"] == "fp4":
        raise CheckpointError("fp4 in a later stage of a weight is not supported")
    element = _ELEMENTS[spec["dtype"]]
    require("weight.is_dynamic", spec["is_dynamic"] or False, (False,))
    require("weight.scale_format", spec.get("scale_format") or "float32", ("float32",))
    require("weight.zero_point_type", spec.get("zero_point_type") or "int32", ("int32",))
    if element != "fp8":
        require("weight.symmetric", spec.get("symmetric"), (True, False))
    unsigned = spec["dtype"].startswith("u")
    weights = Weights(element, _span(spec, element), _is_symmetric(spec))
    return Spelling(weights, unsigned=unsigned, per_group=spec["qscheme"] == "per_group")


def _span(spec: Spec, element: Element) -> Span:
    schemes = {
        "int4": ("per_channel", "per_group"),
        "int8": ("per_tensor", "per_channel", "per_group"),
        "fp8": ("per_tensor", "per_channel", "per_block"),
    }
    require(f"{spec['dtype']} weight.qscheme", qscheme := spec.get("qscheme"), schemes[element])
    if qscheme == "per_tensor":
        return TENSOR
    if qscheme == "per_block":
        return read_block_size("weight.block_size", spec.get("block_size"))
    if qscheme == "per_channel":
        require("per_channel weight.ch_axis", spec["ch_axis"], (0,))
        return CHANNEL
    require("per_group weight.ch_axis", spec["ch_axis"], (1, -1))
    return 1, read_group_size("weight.group_size", spec.get("group_size"))


def _read_inputs(spec: Spec) -> Inputs | None:
    """None for a way of quantizing that we lack."""
    activations = _activations(spec)
    is_plain = (
        spec.get("round_method") in (None, "half_even", "round")
        and spec.get("scale_format") in (None, "float32")
        and spec.get("zero_point_type") in (None, "int32")
        and (activations == "static" or spec.get("scale_type") in _FLOAT_SCALES)
    )
    element = _ELEMENTS.get(str(spec.get("dtype")))
    if element is None or activations is None or not is_plain:
        return None
    if activations != "static" and spec["dtype"] == "uint8" and spec.get("symmetric"):
        return None  # Quark's zero point is then 0, which cuts negative inputs off
    return Inputs(element, activations, _is_symmetric(spec))


def _is_symmetric(spec: Spec) -> bool:
    """An unsigned type has a zero point whatever it says: 0 or 128, depending on the observer."""
    is_signed = not spec["dtype"].startswith("u")
    return spec["dtype"] == "fp8_e4m3" or (is_signed and spec.get("symmetric") is not False)


def _activations(spec: Spec) -> Activations | None:
    qscheme, axis = spec.get("qscheme"), spec["ch_axis"]
    if qscheme == "per_tensor":
        return "tensor" if spec["is_dynamic"] else "static"
    if spec["is_dynamic"] and (qscheme, axis) == ("per_channel", 1):
        return "token"
    if spec["is_dynamic"] and (qscheme, axis, spec.get("group_size")) == (
        "per_group",
        -1,
        BLOCK_SIZE,
    ):
        return "group"
    return None
