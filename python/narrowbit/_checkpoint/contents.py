"""What a quantized checkpoint holds for a model, found from its config and its headers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from narrowbit._checkpoint import experts, names
from narrowbit._checkpoint.coding import Coding, Reading
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.files import (
    FLOATS,
    StoredTensor,
    common_place,
    read_headers,
    stored_dtypes,
)
from narrowbit._checkpoint.formats import read_block
from narrowbit._checkpoint.layout import quantized_layers
from narrowbit._checkpoint.placeholders import fit_placeholder, linear_layers, replace_layers
from narrowbit._checkpoint.problems import CheckpointError, about
from narrowbit._nn import QuantizedLinear

_QUANTIZATION_NAME = re.compile(
    r"(^|\.)((weight|input|output|activation|kv|[qkv])_(global_)?(scale|zero_point)\w*"
    r"|weight_(packed|g_idx)|qweight|qzeros|scales|g_idx|input_(rotation|prescale)"
    r"|(weight|input|output|bias)_quantizer\..*|weight\.(\w*absmax|\w*quant_map|quant_state\..*))$"
)


@dataclass
class Contents:
    block: dict[str, Any]
    layers: list[Layer]  # every linear one
    codings: dict[Layer, Coding]  # of those that are quantized
    placement: names.Placement  # whose `direct` has the quantized layers' tensors, as decoded
    unapplied: list[str] = field(default_factory=list)
    # By name after renaming: tensors that serve what is unapplied, and zero points that must be 0.
    idle: dict[str, StoredTensor] = field(default_factory=dict)
    zeros: dict[str, StoredTensor] = field(default_factory=dict)


def survey(model: PreTrainedModel, block: Any, files: Sequence[str | Path]) -> Contents:
    """Gives an empty model its quantized layers, and checks every name, dtype and shape.

    With a quantizer active, transformers accepts any shape, and only logs a missing or stray
    tensor. Of the values, this reads only those that decide a scheme: `g_idx` and `quant_state`.
    """
    config_file, where = Path(files[0]).with_name("config.json"), common_place(files)
    reading, stored = read_block(block, config_file), read_headers(files)
    experts.separate_quantized(model, stored)
    experts.check_float_experts(model, stored)
    layers = list(linear_layers(model, stored))
    required = names.required_keys(model)
    expected = [own for own in layers if own.tensors or f"{own.names[0]}.weight" in required]
    codings = replace_layers(model, expected, reading, config_file)
    contents = Contents(block, layers, codings, names.place(model, stored))
    _refuse_reshaped(contents.placement)
    _place_layers(model, contents, where)
    _sort_unused(model, contents, reading)
    _check_headers(model, contents.placement)
    return contents


def _refuse_reshaped(placement: names.Placement) -> None:
    for tensor in placement.reshaped:
        if _QUANTIZATION_NAME.search(tensor.name) or tensor.dtype not in FLOATS:
            raise tensor.error(
                "is quantized, and transformers stacks or splits it while loading; "
                "that is not supported"
            )


def _place_layers(model: PreTrainedModel, contents: Contents, where: Path) -> None:
    placement, modules = contents.placement, quantized_layers(model)
    own = {tensor.name for layer in contents.codings for tensor in layer.tensors.values()}
    placement.direct = {k: t for k, t in placement.direct.items() if t.name not in own}
    placement.unused = {k: t for k, t in placement.unused.items() if t.name not in own}
    for layer, coding in contents.codings.items():
        with about(path := layer.names[0]):
            _place_layer(layer, coding, modules[path], placement, where)


def _place_layer(
    layer: Layer, coding: Coding, empty: QuantizedLinear, placement: names.Placement, where: Path
) -> None:
    path, wanted = layer.names[0], empty.state_dict()
    coding.check_headers(layer, where)
    tensors = coding.to_layer(layer, wanted)
    derived = empty._storage.derived(empty.weight).keys()
    for name in sorted(
        wanted.keys() - tensors.keys() - derived - empty._storage.constants("meta").keys()
    ):
        file = next((tensor.file for tensor in tensors.values()), where)
        raise CheckpointError(
            f"{file}: tensor {layer.names[-1]}.{name} is missing; "
            f"config.json makes that layer {coding.scheme.name}"
        )
    fit_placeholder(empty, tensors)
    for name, tensor in tensors.items():
        is_taken = name in wanted and name not in derived
        (placement.direct if is_taken else placement.unused)[f"{path}.{name}"] = tensor


def _sort_unused(model: PreTrainedModel, contents: Contents, reading: Reading) -> None:
    layers, unused = quantized_layers(model), contents.placement.unused
    for unapplied in dict.fromkeys((*reading.unapplied, *reading.undeclared)):
        serves = re.compile(rf"\.({unapplied.tensors})$").search
        found = {key: unused.pop(key) for key in [*filter(serves, unused)]}
        contents.idle |= found
        if found or unapplied in reading.unapplied:
            contents.unapplied.append(unapplied.what)
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    for key in list(unused):
        in_quantized_layer = names.layer_path(key) in layers
        if key.endswith("_zero_point") and in_quantized_layer:  # of a symmetric scheme
            contents.zeros[key] = unused.pop(key)
        elif any(re.search(pattern, key) for pattern in ignored):
            continue
        elif in_quantized_layer or _QUANTIZATION_NAME.search(key):
            with about(names.layer_path(key)):
                raise unused.pop(key).stray()


def _check_headers(model: PreTrainedModel, placement: names.Placement) -> None:
    layers, wanted = quantized_layers(model), model.state_dict()
    for key, tensor in placement.direct.items():
        own = wanted[key]
        is_typed = own.is_floating_point() or names.layer_path(key) in layers
        with about(names.layer_path(key)):
            tensor.check_header(stored_dtypes(own.dtype) if is_typed else None, own.shape)
