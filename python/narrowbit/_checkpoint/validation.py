"""Checks stored tensors against the model that will take them.

With a quantizer active, transformers accepts any shape, and only logs a missing or stray tensor.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import PreTrainedModel

from narrowbit._checkpoint.description import CheckpointError
from narrowbit._checkpoint.files import DTYPES, StoredTensor
from narrowbit._checkpoint.layout import quantized_layers
from narrowbit._checkpoint.names import Placement, layer_path
from narrowbit._nn import QuantizedLinear

_FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")
# What a tensor of each dtype may be stored as, unless it is an ordinary float.
_EXACT_DTYPES: dict[torch.dtype, tuple[str, ...]] = {
    dtype: (name,) for name, dtype in DTYPES.items() if name not in _FLOAT_DTYPES
}
_EXACT_DTYPES[torch.int64] = ("I64", "I32")
_QUANTIZATION_NAME = re.compile(
    r"(^|\.)((weight|input|output|[qkv])_(global_)?(scale|zero_point)\w*|weight_(packed|g_idx)"
    r"|weight\.(\w*absmax|\w*quant_map|quant_state\..*))$"
)


def check_float_tensors(stored: Iterable[StoredTensor]) -> None:
    """transformers would take the codes of a checkpoint that lost its block for float weights."""
    for tensor in stored:
        is_codes = tensor.name.endswith((".weight", ".weight_packed"))
        if (is_codes and tensor.dtype not in _FLOAT_DTYPES) or ".quant_state." in tensor.name:
            raise tensor.error(
                f"is {tensor.dtype}, but config.json has no quantization_config to decode it with"
            )


def check_quantized_tensors(model: PreTrainedModel, placement: Placement, where: Path) -> None:
    layers = quantized_layers(model)
    for tensor in placement.reshaped:
        if _QUANTIZATION_NAME.search(tensor.name) or tensor.dtype not in _FLOAT_DTYPES:
            raise tensor.error(
                "is quantized, and transformers stacks or splits it while loading (as it does "
                "experts); that is not supported"
            )
    wanted = model.state_dict()
    for path, layer in layers.items():
        weight = placement.direct.get(f"{path}.{layer._storage.codes}")
        for name in layer.state_dict():
            if f"{path}.{name}" not in placement.direct:
                raise CheckpointError(
                    f"{weight.file if weight else where}: tensor {path}.{name} is missing; "
                    f"config.json makes that layer {layer.scheme.name}"
                )
    for key, tensor in placement.unused.items():
        _check_unused(model, key, tensor, in_quantized_layer=layer_path(key) in layers)
    for key, tensor in placement.direct.items():
        _check_header(tensor, wanted[key], in_quantized_layer=layer_path(key) in layers)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key, tensor in placement.direct.items():
        path, _, name = key.rpartition(".")
        if path in layers:
            _check_values(layers[path], name, tensor)
        elif key in parameters:  # a buffer may be a mask that holds infinities
            _check_finite(tensor)
    for tensor in placement.reshaped:
        _check_finite(tensor)


def _check_unused(
    model: PreTrainedModel, key: str, tensor: StoredTensor, in_quantized_layer: bool
) -> None:
    # Older writers store a symmetric scheme's zero points.
    if key.endswith("_zero_point") and in_quantized_layer and not tensor.read().float().any():
        return
    if any(re.search(dropped, key) for dropped in model._keys_to_ignore_on_load_unexpected or ()):
        return
    if in_quantized_layer or _QUANTIZATION_NAME.search(key):
        raise tensor.error("is stray: under the scheme in config.json, no layer takes it")


def _check_header(tensor: StoredTensor, wanted: torch.Tensor, in_quantized_layer: bool) -> None:
    if in_quantized_layer or wanted.is_floating_point():
        dtypes = _EXACT_DTYPES.get(wanted.dtype, _FLOAT_DTYPES)
        if tensor.dtype not in dtypes:
            raise tensor.error(f"is {tensor.dtype}, but config.json needs {' or '.join(dtypes)}")
    if tensor.shape != wanted.shape:
        raise tensor.error(
            f"has shape {list(tensor.shape)}, but config.json needs {list(wanted.shape)}"
        )


def _check_values(layer: QuantizedLinear, name: str, tensor: StoredTensor) -> None:
    # Some of int4's producers give a scale the sign of its group's largest weight.
    if name.endswith("_scale") and layer.scheme.packing != "int4":
        _check_scale(tensor, may_be_zero=name != "input_scale")
    elif name in layer._storage.constants("meta"):
        if fault := layer._storage.wrong_constant(name, tensor.read()):
            raise tensor.error(f"{fault} for scheme {layer.scheme.name}")
    else:
        _check_finite(tensor)


def _check_scale(tensor: StoredTensor, may_be_zero: bool) -> None:
    values = tensor.read().float()
    usable = values.isfinite() & (values >= 0 if may_be_zero else values > 0)
    if not usable.all():
        raise tensor.error(f"holds {values[~usable][0].item()}, which is not a usable scale")


def _check_finite(tensor: StoredTensor) -> None:
    if 0 in tensor.shape:
        return
    # Reductions only, so that nothing of the tensor's size is allocated.
    if tensor.dtype == "F8_E4M3":
        codes = tensor.read()  # its two NaNs are the bytes 0x7f and 0xff
        finite = codes.view(torch.int8).max() < 0x7F and codes.view(torch.uint8).max() < 0xFF
    elif tensor.dtype in _FLOAT_DTYPES:
        finite = torch.stack(torch.aminmax(tensor.read())).isfinite().all()
    else:
        return
    if not finite:
        raise tensor.error("holds NaN or infinity")
