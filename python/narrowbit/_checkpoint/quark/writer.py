"""Writes the `quantization_config` block, and says how each layer is stored under it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from narrowbit._checkpoint.coding import Coding, is_writable, specs_of
from narrowbit._checkpoint.description import Layer, Layout
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._checkpoint.quark import tensors
from narrowbit._nn.schemes import Scheme
from narrowbit.ops._arguments import BLOCK_SIZE

METHOD = "quark"

_DTYPES = {"int8": "int8", "fp8": "fp8_e4m3", "int4": "int4"}
# Quark checks the observer against the qscheme, and runs it on dynamic inputs.
_OBSERVERS = {
    "per_tensor": "PerTensorMinMaxObserver",
    "per_channel": "PerChannelMinMaxObserver",
    "per_group": "PerGroupMinMaxObserver",
    "per_block": "PerBlock2DMinMaxObserver",
}
_INPUTS: dict[str, dict[str, Any]] = {
    "static": {"qscheme": "per_tensor"},
    "tensor": {"qscheme": "per_tensor", "is_dynamic": True},
    "token": {"qscheme": "per_channel", "is_dynamic": True, "ch_axis": 1},
    "group": {"qscheme": "per_group", "is_dynamic": True, "ch_axis": -1, "group_size": BLOCK_SIZE},
}


def holds(scheme: Scheme) -> bool:
    is_fp8_in_groups = (scheme.dtype, scheme.granularity) == (torch.float8_e4m3fn, "group")
    return is_writable(scheme) and not scheme.reordered and not is_fp8_in_groups


def write(layout: Layout) -> dict[str, Any]:
    _refuse_what_quark_would_misread(layout)
    ((usual, _),) = Counter(layout.quantized.values()).most_common(1)
    prefix = layout.optional_prefix
    experts = _names(layout.float_experts, prefix)
    return {
        "quant_method": METHOD,
        "quant_mode": "eager_mode",
        "global_quant_config": _entry(usual),
        "layer_type_quant_config": {},
        "layer_quant_config": {
            name: _entry(scheme)
            for layer, scheme in layout.quantized.items()
            if scheme != usual
            for name in _names([layer], prefix)
        },
        "exclude": [*_names(layout.float_layers, prefix), *experts, *(f"{e}.*" for e in experts)],
        "kv_cache_quant_config": {},
        "softmax_quant_spec": None,
        "algo_config": None,
        "export": {  # vLLM needs it
            "weight_format": "real_quantized",
            "pack_method": "reorder",
            "kv_cache_group": [],
            "min_kv_scale": 0.0,
            "weight_merge_groups": None,
        },
    }


def coding(layer: Layer, scheme: Scheme) -> Coding:
    spelling = tensors.Spelling(*specs_of(scheme), per_group=scheme.granularity == "group")
    return tensors.coding(layer, spelling)


def _refuse_what_quark_would_misread(layout: Layout) -> None:
    if layout.has_conv1d:
        raise CheckpointError("save: format quark has no place for GPT-2's Conv1D layers")
    for layer, scheme in layout.quantized.items():
        rows, columns = layer.shape
        if scheme.granularity == "block" and (rows % BLOCK_SIZE or columns % BLOCK_SIZE):
            needed = f"whole blocks of {BLOCK_SIZE}"
        elif scheme.activations == "group" and columns % BLOCK_SIZE:
            needed = f"a multiple of {BLOCK_SIZE} inputs"
        elif scheme.packing == "int4" and rows % 8:
            needed = "a multiple of 8 outputs"
        else:
            continue
        raise CheckpointError(
            f"save: format quark needs {needed} for {scheme.name}, but the weight of "
            f"{layer.names[0]} has shape {[rows, columns]}; skip that layer or use another format"
        )


def _entry(scheme: Scheme) -> dict[str, Any]:
    weights, inputs = specs_of(scheme)
    layouts: dict[str, dict[str, Any]] = {
        "tensor": {},
        "channel": {"ch_axis": 0},
        "group": {"ch_axis": -1, "group_size": scheme.group_size},
        "block": {"block_size": list(weights.span)},
    }
    layout = {"qscheme": f"per_{scheme.granularity}", **layouts[scheme.granularity]}
    return {
        "weight": _spec(weights.element, weights.symmetric, layout),
        "input_tensors": inputs
        and _spec(inputs.element, inputs.symmetric, _INPUTS[inputs.activations]),
        "output_tensors": None,
        "bias": None,
        "target_device": None,
    }


def _spec(element: str, symmetric: bool, layout: dict[str, Any]) -> dict[str, Any]:
    return {
        "dtype": _DTYPES[element],
        "symmetric": symmetric,
        "is_dynamic": False,
        "ch_axis": None,
        "group_size": None,
        "round_method": "half_even",
        "scale_type": "float",
        "observer_cls": _OBSERVERS[layout["qscheme"]],
        **layout,
    }


def _names(layers: Iterable[Layer], prefix: str) -> list[str]:
    """Exact names, as Quark and vLLM share no other kind, and sorting them changes nothing."""
    names = [name for layer in layers for name in layer.names]
    return [*names, *(f"{prefix}.{name}" for name in names)] if prefix else names
