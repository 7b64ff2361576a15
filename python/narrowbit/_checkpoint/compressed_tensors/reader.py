"""Reads the `quantization_config` block, and refuses by name whatever we cannot run."""

import re
from dataclasses import dataclass
from typing import Any

from narrowbit._checkpoint.compressed_tensors import spelling
from narrowbit._checkpoint.description import CheckpointError, Layer, SchemeLookup
from narrowbit._nn.schemes import GROUP_SIZES, SCHEMES, Scheme, four_bit_scheme

_GROUP_KEYS = ("targets", "format", "weights", "input_activations")
_ELEMENT_KEYS = ("num_bits", "type", "symmetric")
_LAYOUT_KEYS = ("strategy", "dynamic", "group_size", "block_structure")
# These say how the scales were found or stored, which the tensors show anyway.
_PRODUCER_KEYS = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype", "actorder")

# A group may be just a preset's name and its targets.
_PRESETS = {
    "W8A8": ("int", "channel", "token"),
    "INT8": ("int", "channel", "token"),
    "FP8": ("float", "tensor", "static"),
    "FP8_DYNAMIC": ("float", "channel", "token"),
    "FP8_BLOCK": ("float", "block", "group"),
}
_PACKED_PRESETS = {
    "W4A16": SCHEMES["int4"],
    "W4A16_ASYM": four_bit_scheme("int4", 128, symmetric=False),
}


@dataclass(frozen=True)
class _Group:
    scheme: Scheme
    takes_conv1d: bool = False


def read(block: dict[str, Any]) -> SchemeLookup:
    _refuse_extensions(block)
    groups = block.get("config_groups")
    if not isinstance(groups, dict) or not groups:
        raise CheckpointError(f"config_groups is {groups!r}, but must hold at least one group")
    by_target: dict[str, _Group] = {}
    for name, entry in groups.items():
        try:
            targets, group = _read_group(name, entry, block.get("format"))
        except CheckpointError as error:
            raise CheckpointError(f"group {name!r}: {error}") from None
        by_target |= dict.fromkeys(targets, group)
    targeted = _Matcher(list(by_target))
    ignored = _Matcher(_read_patterns("ignore", block.get("ignore") or []))

    def scheme_of(layer: Layer) -> Scheme | None:
        target = targeted.best_match(layer)
        if target is None or ignored.best_match(layer) is not None:
            return None
        if ordering := layer.tensors.get("weight_g_idx"):
            raise ordering.error("orders the columns by g_idx, which is not supported")
        group = by_target[target]
        return group.scheme if group.takes_conv1d or "Linear" in layer.classes else None

    return scheme_of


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
        if value and key.endswith(("_config", "_scheme")):
            raise CheckpointError(f"{key} is not supported")


def _read_patterns(key: str, patterns: object) -> list[str]:
    if not isinstance(patterns, list) or not all(isinstance(p, str) for p in patterns):
        raise CheckpointError(f"{key} is {patterns!r}, but must be a list of names")
    for pattern in patterns:
        if pattern.startswith("re:"):
            try:
                re.compile(pattern[3:])
            except re.error as error:
                raise CheckpointError(f"{key} has a broken regex {pattern!r}: {error}") from None
    return patterns


def _read_group(name: str, entry: object, default_format: object) -> tuple[list[str], _Group]:
    stored_as = (entry.get("format") if isinstance(entry, dict) else None) or default_format
    _require("format", stored_as, (*spelling.PLAIN_FORMATS, spelling.PACKED_FORMAT))
    is_packed = stored_as == spelling.PACKED_FORMAT
    if not isinstance(entry, dict):
        preset = name.upper()
        _require(f"{stored_as} preset", preset, tuple(_PACKED_PRESETS if is_packed else _PRESETS))
        scheme = _PACKED_PRESETS[preset] if is_packed else _scheme(*_PRESETS[preset])
        return _read_patterns("targets", entry), _Group(scheme)

    _refuse_other_keys("", entry, _GROUP_KEYS)
    weights = entry.get("weights")
    mark = None
    if isinstance(weights, dict):
        weights = dict(weights)
        mark = weights.pop(spelling.CONV1D_KEY, None)
        if mark is not None:
            _require(f"weights.{spelling.CONV1D_KEY}", mark, (spelling.CONV1D_MARK,))
    read_scheme = _read_packed if is_packed else _read_plain
    group = _Group(read_scheme(weights, entry.get("input_activations")), mark is not None)
    return _read_patterns("targets", entry.get("targets")), group


def _read_plain(weights: object, inputs: object) -> Scheme:
    element, granularity = _read_arguments("weights", weights, spelling.WEIGHTS)
    activations = "float"
    if inputs is not None:
        input_element, activations = _read_arguments(
            "input_activations", inputs, spelling.ACTIVATIONS
        )
        _require("input_activations.type", input_element, (element,))
    return _scheme(element, granularity, activations)


def _read_packed(weights: object, inputs: object) -> Scheme:
    role = f"{spelling.PACKED_FORMAT} weights"
    weights = _known_arguments(role, weights)
    _require(f"{role}.num_bits", weights.get("num_bits", 8), (4,))
    _require(f"{role}.type", str(weights.get("type", "int")).lower(), ("int",))
    _require(f"{role}.symmetric", symmetric := weights.get("symmetric", True), (True, False))
    if inputs is not None:
        raise CheckpointError(f"input_activations with {role} are not supported")
    if (order := weights.get("actorder")) and str(order).lower() not in ("weight", "static"):
        raise CheckpointError(
            f"{role}.actorder {order!r} orders the columns by g_idx, which is not supported"
        )
    layout = _layout(weights)
    _require(f"{role}.strategy", layout.pop("strategy"), ("group",))
    _require(f"{role}.group_size", size := layout.pop("group_size", None), GROUP_SIZES)
    _require(f"{role}.dynamic", layout.pop("dynamic"), (False,))
    _refuse_other_keys(f"{role}.", layout, ())
    return four_bit_scheme("int4", int(size), symmetric=bool(symmetric))


def _read_arguments(
    role: str, arguments: object, spellings: dict[str, dict[str, Any]]
) -> tuple[str, str]:
    """Returns the element type and the key of `spellings` that the arguments spell."""
    arguments = _known_arguments(role, arguments)
    _require(f"{role}.num_bits", arguments.get("num_bits", 8), (8,))
    element = str(arguments.get("type", "int")).lower()
    _require(f"{role}.type", element, tuple(spelling.TYPES.values()))
    if arguments.get("symmetric", True) is not True:
        raise CheckpointError(f"asymmetric {role} (symmetric: false) are not supported")
    layout = _layout(arguments)
    for key, known in spellings.items():
        if layout == known:
            return element, key
    given = ", ".join(f"{key} {value!r}" for key, value in layout.items())
    raise CheckpointError(f"{role} with {given} are not supported")


def _known_arguments(role: str, arguments: object) -> dict[str, Any]:
    if not isinstance(arguments, dict):
        raise CheckpointError(f"{role} is {arguments!r}, but must be an object")
    _refuse_other_keys(f"{role}.", arguments, _ELEMENT_KEYS + _LAYOUT_KEYS + _PRODUCER_KEYS)
    return arguments


def _layout(arguments: dict[str, Any]) -> dict[str, Any]:
    """What shares a scale, with the format's defaults filled in."""
    layout = {key: arguments[key] for key in _LAYOUT_KEYS if arguments.get(key) is not None}
    layout.setdefault("dynamic", False)
    if layout.get("group_size") == -1:
        del layout["group_size"]
        layout.setdefault("strategy", "channel")
    layout.setdefault("strategy", "group" if "group_size" in layout else "tensor")
    if layout.get("block_structure") == "128x128":
        layout["block_structure"] = [128, 128]
    return layout


def _scheme(element: str, granularity: Any, activations: Any) -> Scheme:
    dtype = next(dtype for dtype, name in spelling.TYPES.items() if name == element)
    # Per-tensor weights have no scheme name of their own, but run wherever per-channel ones do.
    named_granularity = "channel" if granularity == "tensor" else granularity
    for named in SCHEMES.values():
        if (named.dtype, named.granularity, named.activations) == (
            dtype,
            named_granularity,
            activations,
        ):
            if granularity == named.granularity:
                return named
            return Scheme(f"{named.name} (per tensor)", dtype, granularity, activations)
    raise CheckpointError(
        f"{element} weights per {granularity} with {activations} activations are not supported"
    )


def _refuse_other_keys(prefix: str, entry: dict[str, Any], known: tuple[str, ...]) -> None:
    for key, value in entry.items():
        if key not in known and value is not None:
            raise CheckpointError(f"{prefix}{key} is not supported")


def _require(key: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise CheckpointError(f"{key} {value!r} is not supported; narrowbit reads {choices}")
