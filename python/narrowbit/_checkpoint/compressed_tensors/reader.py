"""Reads the `quantization_config` block, and refuses by name whatever we cannot run."""

import re
from dataclasses import dataclass
from typing import Any

from narrowbit._checkpoint.coding import CHANNEL, TENSOR, Coding, Inputs, Weights, reading
from narrowbit._checkpoint.coding.reading import (
    Reading,
    Unapplied,
    read_block_size,
    read_group_size,
    read_object,
    read_patterns,
    require,
)
from narrowbit._checkpoint.coding.specs import Element, Span
from narrowbit._checkpoint.compressed_tensors import spelling, tensors
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._nn.schemes import E2M1_SCHEMES
from narrowbit._parsing import check_version

_GROUP_KEYS = ("targets", "format", "weights", "input_activations", "output_activations")
_ELEMENT_KEYS = ("num_bits", "type", "symmetric")
_LAYOUT_KEYS = ("strategy", "dynamic", "group_size", "block_structure")
# These say how the scales were found or stored, which the tensors show anyway.
_PRODUCER_KEYS = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype", "actorder")

_ELEMENTS: dict[str, tuple[Element, ...]] = {
    **dict.fromkeys(spelling.PLAIN_FORMATS, ("int8", "fp8", "int4")),
    spelling.PACKED_FORMAT: ("int4", "int8"),
    "mxfp4-pack-quantized": ("mxfp4",),
    "nvfp4-pack-quantized": ("nvfp4",),
}
_STRATEGIES = {"int4": ("channel", "group"), "mxfp4": ("group",), "nvfp4": ("tensor_group",)}

# A group may be just a preset's name and its targets. These are its weights and inputs.
_FP8 = {"type": "float"}
_TOKEN, _GROUP = spelling.ACTIVATIONS["token"], spelling.ACTIVATIONS["group"]
_PRESETS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "W8A8": ({"strategy": "channel"}, _TOKEN),
    "INT8": ({"strategy": "channel"}, _TOKEN),
    "FP8": (_FP8, _FP8),
    "FP8_DYNAMIC": (_FP8 | {"strategy": "channel"}, _FP8 | _TOKEN),
    "FP8_BLOCK": (_FP8 | {"strategy": "block", "block_structure": [128, 128]}, _FP8 | _GROUP),
    "W8A16": ({"group_size": 128}, None),
    "W4A16": ({"num_bits": 4, "group_size": 128}, None),
    "W4A16_ASYM": ({"num_bits": 4, "group_size": 128, "symmetric": False}, None),
}


@dataclass(frozen=True)
class _Group:
    weights: Weights
    inputs: Inputs | None
    packed: bool
    reordered: bool
    takes_conv1d: bool


def read(block: dict[str, Any]) -> Reading:
    _refuse_extensions(block)
    groups = block.get("config_groups")
    if not isinstance(groups, dict) or not groups:
        raise CheckpointError(f"config_groups is {groups!r}, but needs to hold at least one group")
    unapplied = [reading.KV_CACHE] if block.get("kv_cache_scheme") else []
    by_target: dict[str, _Group] = {}
    for name, entry in groups.items():
        try:
            entry = entry if isinstance(entry, dict) else _preset(name, entry)
            group = _read_group(entry, block.get("format"), unapplied)
            by_target |= dict.fromkeys(read_patterns("targets", entry.get("targets")), group)
        except CheckpointError as error:
            raise CheckpointError(f"group {name!r}: {error}") from None
    targeted = _Matcher(list(by_target))
    ignored = _Matcher(read_patterns("ignore", block.get("ignore") or []))

    def coding_of(layer: Layer) -> Coding | None:
        target = targeted.best_match(layer)
        if target is None or ignored.best_match(layer) is not None:
            return None
        group = by_target[target]
        if not group.takes_conv1d and "Linear" not in layer.classes:
            return None
        return tensors.coding(
            layer, group.weights, group.inputs, packed=group.packed, reordered=group.reordered
        )

    return Reading(coding_of, tuple(unapplied))


class _Matcher:
    """The format's order: an exact name, then regexes alphabetically, then a class."""

    def __init__(self, patterns: list[str]) -> None:
        self._exact = set(patterns)
        self._regexes = {p: re.compile(p[3:]) for p in sorted(patterns) if p.startswith("re:")}

    def best_match(self, layer: Layer) -> str | None:
        for name in layer.names:
            if name in self._exact:
                return name
        for pattern, regex in self._regexes.items():
            if any(map(regex.match, layer.names)):
                return pattern
        return min(self._exact.intersection(layer.classes), default=None)


def _refuse_extensions(block: dict[str, Any]) -> None:
    for key, value in block.items():
        # Zeros that are stored like any other weight need nothing from us.
        if key == "sparsity_config" and isinstance(value, dict) and value.get("format") == "dense":
            continue
        if value and key.endswith(("_config", "_scheme")) and key != "kv_cache_scheme":
            raise CheckpointError(f"{key} is not supported")


def _preset(name: str, targets: object) -> dict[str, Any]:
    require("preset", name.upper(), tuple(_PRESETS))
    weights, inputs = _PRESETS[name.upper()]
    return {"targets": targets, "weights": weights, "input_activations": inputs}


def _read_group(
    entry: dict[str, Any], default_format: object, unapplied: list[Unapplied]
) -> _Group:
    stored_as = entry.get("format") or default_format
    require("format", stored_as, tuple(_ELEMENTS))
    _refuse_other_keys("", entry, _GROUP_KEYS)
    arguments = dict(read_object("weights", entry.get("weights")))
    if (mark := arguments.pop(spelling.CONV1D_KEY, None)) is not None:
        _check_conv1d_mark(mark)
    weights = _read_weights(arguments, str(stored_as))
    inputs = None
    if entry.get("input_activations") is not None:
        inputs = _read_inputs(entry["input_activations"], weights, unapplied)
    if entry.get("output_activations") is not None:
        unapplied.append(reading.OUTPUTS)
    # An `actorder` of "weight" or "static" leaves no trace in the tensors.
    reordered = str(arguments.get("actorder")).lower() in ("group", "dynamic", "true")
    return _Group(weights, inputs, stored_as == spelling.PACKED_FORMAT, reordered, mark is not None)


def _check_conv1d_mark(mark: object) -> None:
    key, newest = f"weights.{spelling.CONV1D_KEY}", spelling.CONV1D_MARK["version"]
    try:
        check_version(f"{key}.version", read_object(key, mark).get("version"), newest)
    except ValueError as error:
        raise CheckpointError(str(error)) from None
    require(key, mark, (spelling.CONV1D_MARK,))


def _read_weights(arguments: dict[str, Any], stored_as: str) -> Weights:
    kind, symmetric, layout = _read_arguments("weights", arguments)
    elements = {spelling.ELEMENTS[element]: element for element in _ELEMENTS[stored_as]}
    require(f"{stored_as} weights.type", kind[0], tuple(dict.fromkeys(t for t, _ in elements)))
    require(f"{stored_as} weights.num_bits", kind[1], tuple(b for t, b in elements if t == kind[0]))
    element = elements[kind]
    if not symmetric and kind[0] == "float":
        raise CheckpointError("asymmetric float weights (symmetric: false) are not supported")
    require("weights.dynamic", layout.pop("dynamic"), (False,))
    strategies = _STRATEGIES.get(element, ("tensor", "channel", "group", "block"))
    require("weights.strategy", strategy := layout.pop("strategy"), strategies)
    span: Span = TENSOR if strategy == "tensor" else CHANNEL
    if element in E2M1_SCHEMES:
        span = (1, E2M1_SCHEMES[element].group_size)
        require(f"{element} weights.group_size", layout.pop("group_size", None), span[1:])
    elif strategy == "group":
        span = (1, read_group_size("weights.group_size", layout.pop("group_size", None)))
    elif strategy == "block":
        span = read_block_size("weights.block_structure", layout.pop("block_structure", None))
    for key, value in layout.items():
        raise CheckpointError(f"weights.{key} {value!r} is not supported with strategy {strategy}")
    return Weights(element, span, symmetric)


def _read_inputs(arguments: object, weights: Weights, unapplied: list[Unapplied]) -> Inputs | None:
    kind, symmetric, layout = _read_arguments("input_activations", arguments)
    element = next((name for name, own in spelling.ELEMENTS.items() if own == kind), "")
    for activations, known in spelling.ACTIVATIONS.items():
        if layout == known and weights.takes(inputs := Inputs(element, activations, symmetric)):
            return inputs
    what = f"{kind[1]}-bit {kind[0]} quantization of inputs per {layout['strategy']}"
    unapplied.append(Unapplied(f"{what} to {weights.element} weights", reading.INPUTS))
    return None


def _read_arguments(role: str, given: object) -> tuple[tuple[str, Any], bool, dict[str, Any]]:
    """The type and bits, the symmetry, and what shares a scale, with the defaults filled in."""
    arguments = read_object(role, given)
    _refuse_other_keys(f"{role}.", arguments, _ELEMENT_KEYS + _LAYOUT_KEYS + _PRODUCER_KEYS)
    require(f"{role}.symmetric", symmetric := arguments.get("symmetric", True), (True, False))
    layout = {key: arguments[key] for key in _LAYOUT_KEYS if arguments.get(key) is not None}
    layout.setdefault("dynamic", False)
    if layout.get("group_size") == -1:
        del layout["group_size"]
        if layout.get("strategy", "group") == "group":
            layout["strategy"] = "channel"
    layout.setdefault("strategy", "group" if "group_size" in layout else "tensor")
    if sizes := re.fullmatch(r"(\d{1,9})x(\d{1,9})", str(layout.get("block_structure"))):
        layout["block_structure"] = [int(size) for size in sizes.groups()]
    kind = str(arguments.get("type", "int")).lower(), arguments.get("num_bits", 8)
    return kind, bool(symmetric), layout


def _refuse_other_keys(prefix: str, entry: dict[str, Any], known: tuple[str, ...]) -> None:
    for key, value in entry.items():
        if key not in known and value is not None:
            raise CheckpointError(f"{prefix}{key} is not supported")
