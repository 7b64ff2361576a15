"""Puts an empty `QuantizedLinear` in the place of each layer that a checkpoint quantizes."""

from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

from narrowbit._checkpoint import names
from narrowbit._checkpoint.description import CheckpointError, Layer, SchemeLookup
from narrowbit._checkpoint.files import DTYPES, StoredTensor
from narrowbit._nn import QuantizedLinear, Scheme
from narrowbit._nn.float_layers import conversion_obstacle, is_float_linear, weight_of
from narrowbit._quantize.weight_readers import weight_reader
from narrowbit.ops._arguments import FLOAT_DTYPES


def replace_layers(
    model: PreTrainedModel, scheme_of: SchemeLookup, stored: Mapping[str, StoredTensor], file: Path
) -> dict[Layer, Scheme]:
    """Returns the layers that it replaced. `file` is the config, for errors."""
    stored_layers = names.stored_layers(model, stored)
    replaced = {}
    for path, module in list(model.named_modules()):
        if not is_float_linear(module):
            continue
        stored_path, tensors = stored_layers.get(path, (path, {}))
        classes = tuple(cls.__name__ for cls in type(module).__mro__)
        layer = Layer((path, stored_path), classes, tuple(weight_of(module).shape), tensors)
        if (scheme := scheme_of(layer)) is None:
            continue
        if obstacle := _obstacle(model, path, module, scheme):
            raise CheckpointError(f"{file} quantizes {path}, which is not supported: {obstacle}")
        model.set_submodule(path, _placeholder(module, layer, scheme))
        replaced[layer] = scheme
    if not replaced:
        raise CheckpointError(
            f"{file}: quantization_config targets none of the linear layers of "
            f"{type(model).__name__}"
        )
    return replaced


def _placeholder(module: torch.nn.Module, layer: Layer, scheme: Scheme) -> QuantizedLinear:
    out_features, in_features = layer.shape
    empty = QuantizedLinear(
        in_features,
        out_features,
        module.bias is not None,
        scheme=scheme,
        device="meta",
        dtype=weight_of(module).dtype,
    )
    # Loading casts to the placeholder's dtype, which would round int4's scales.
    scales = layer.tensors.get("weight_scale")
    if scales and DTYPES.get(scales.dtype) in FLOAT_DTYPES and not empty._storage.scales_are_fp32:
        empty.weight_scale.data = empty.weight_scale.data.to(DTYPES[scales.dtype])
    # An offloaded tensor stays on the meta device, where transformers would initialise it.
    for tensor in empty.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    return empty


def _obstacle(
    model: PreTrainedModel, path: str, module: torch.nn.Module, scheme: Scheme
) -> str | None:
    """Other writers quantize layers that only work because their loader decodes the weight."""
    tied = model.all_tied_weights_keys
    if f"{path}.weight" in (*tied, *tied.values()):
        return "its weight is tied to another"
    if reader := weight_reader(model, path, scheme):
        return f"{reader} uses its weight directly"
    in_features = weight_of(module).shape[1]
    if scheme.fitted(in_features) != scheme:
        return f"groups of {scheme.group_size} do not divide its {in_features} inputs"
    return conversion_obstacle(module)
