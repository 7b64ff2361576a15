"""Writes the `quantization_config` block, and says how each layer is stored under it."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from narrowbit._checkpoint.coding import Coding, specs_of
from narrowbit._checkpoint.compressed_tensors import spelling, tensors
from narrowbit._checkpoint.description import Layer, Layout
from narrowbit._nn.schemes import Scheme

_EXPERT_INDEX = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def write(layout: Layout) -> dict[str, Any]:
    schemes = list(dict.fromkeys(layout.quantized.values()))
    # vLLM tries a class before the names of a fused projection's parts, so a class can only stand
    # alone. It would also take in the task head of whoever loads a bare base model.
    by_class = len(schemes) == 1 and not layout.has_conv1d and not layout.optional_prefix
    groups = {}
    for index, scheme in enumerate(schemes):
        targets = ["Linear"] if by_class else _targets(layout, scheme)
        groups[f"group_{index}"] = _group(scheme, targets, layout.has_conv1d)
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": spelling.METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": _patterns(layout.float_layers, layout.optional_prefix)
        + _patterns(layout.float_experts, layout.optional_prefix, tail=r"(\..*)?"),
        "kv_cache_scheme": None,
    }


def coding(layer: Layer, scheme: Scheme) -> Coding:
    weights, inputs = specs_of(scheme)
    return tensors.coding(
        layer, weights, inputs, packed=is_packed(scheme), reordered=scheme.reordered
    )


def is_packed(scheme: Scheme) -> bool:
    """vLLM takes integer weights with float inputs only so, and never with one scale for all."""
    is_weight_only = scheme.activations == "float" and scheme.granularity in ("channel", "group")
    return scheme.packing == "int4" or (scheme.dtype == torch.int8 and is_weight_only)


def _group(scheme: Scheme, targets: list[str], has_conv1d: bool) -> dict[str, Any]:
    weights, inputs = specs_of(scheme)
    kind, bits = spelling.ELEMENTS[weights.element]
    element = {"num_bits": bits, "type": kind}
    arguments = element | {
        "symmetric": weights.symmetric,
        "strategy": scheme.granularity,
        "dynamic": False,
    }
    if scheme.granularity == "group":
        arguments["group_size"] = scheme.group_size
    elif scheme.granularity == "block":
        arguments["block_structure"] = list(weights.span)
    if scheme.reordered:
        arguments["actorder"] = "group"
    if has_conv1d:
        arguments[spelling.CONV1D_KEY] = dict(spelling.CONV1D_MARK)
    return {
        "targets": targets,
        # vLLM needs this in each group of a `mixed-precision` model.
        "format": spelling.PACKED_FORMAT if is_packed(scheme) else f"{kind}-quantized",
        "weights": arguments,
        "input_activations": inputs
        and element | {"symmetric": inputs.symmetric} | spelling.ACTIVATIONS[inputs.activations],
        "output_activations": None,
    }


def _targets(layout: Layout, scheme: Scheme) -> list[str]:
    """One regex stands for a projection of all experts. transformers finds their scheme by it."""
    members = [layer for layer, own in layout.quantized.items() if own == scheme]
    others = {*layout.quantized, *layout.float_layers}.difference(members)
    split = {_any_expert(layer.names[0]) for layer in others}
    singles: list[Layer] = []
    regexes: dict[str, None] = {}
    head = _optional(layout.optional_prefix)
    for layer in members:
        if _EXPERT_INDEX.search(layer.names[0]) and _any_expert(layer.names[0]) not in split:
            regexes |= {f"re:{head}{_any_expert(name)}$": None for name in layer.names}
        else:
            singles.append(layer)
    return [*_patterns(singles, layout.optional_prefix), *regexes]


def _any_expert(name: str) -> str:
    return r"\d+".join(map(re.escape, _EXPERT_INDEX.split(name)))


def _optional(prefix: str) -> str:
    return rf"({re.escape(prefix)}\.)?" if prefix else ""


def _patterns(layers: Iterable[Layer], prefix: str, tail: str = "") -> list[str]:
    # Both names of a renamed layer: transformers matches the model's, and vLLM the files'.
    names = [name for layer in layers for name in layer.names]
    if not prefix and not tail:
        return names
    return [f"re:{_optional(prefix)}{re.escape(name)}{tail}$" for name in names]
