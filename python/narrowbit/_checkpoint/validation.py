"""Checks that no tensor is missing, and the values of those that are there, one at a time."""

import re
from collections.abc import Iterable, Sequence

import torch
from transformers import PreTrainedModel

from narrowbit._checkpoint.contents import Contents
from narrowbit._checkpoint.files import FLOATS, StoredTensor, common_place
from narrowbit._checkpoint.layout import quantized_layers
from narrowbit._checkpoint.names import Placement, layer_path, required_keys
from narrowbit._checkpoint.problems import CheckpointError, about
from narrowbit._nn import QuantizedLinear


def check_float_tensors(stored: Iterable[StoredTensor]) -> None:
    """transformers would take the codes of a checkpoint that lost its block for float weights."""
    for tensor in stored:
        is_codes = tensor.name.endswith((".weight", ".weight_packed", ".qweight"))
        if (is_codes and tensor.dtype not in FLOATS) or ".quant_state." in tensor.name:
            raise tensor.error(
                f"is {tensor.dtype}, but config.json has no quantization_config to decode it with"
            )


def check_complete(model: PreTrainedModel, placement: Placement, files: Sequence[str]) -> None:
    """transformers fills a missing tensor with random numbers, which only suits a new task head."""
    tied = model.all_tied_weights_keys
    present = {*placement.direct, *placement.reshaped_into}
    present |= {key for pair in tied.items() if present.intersection(pair) for key in pair}
    layers, ignored = quantized_layers(model), model._keys_to_ignore_on_load_missing or ()
    for key in sorted(required_keys(model) - present):
        is_checked = key.rpartition(".")[0] in layers and not key.endswith(".bias")
        if not is_checked and not any(re.search(pattern, key) for pattern in ignored):
            with about(layer_path(key)):
                raise CheckpointError(f"{common_place(files)}: tensor {key} is missing")


def check_float_headers(model: PreTrainedModel, placement: Placement) -> None:
    wanted = model.state_dict()
    for key, tensor in placement.direct.items():
        with about(layer_path(key)):
            own = wanted[key]
            tensor.check_header(FLOATS if own.is_floating_point() else None, own.shape)


def check_values(model: PreTrainedModel, contents: Contents) -> None:
    layers, placement = quantized_layers(model), contents.placement
    for key, tensor in contents.zeros.items():
        if tensor.read().float().any():
            with about(layer_path(key)):
                raise tensor.stray()
    for layer, coding in contents.codings.items():
        with about(layer.names[0]):
            coding.check_implied(layer)
            for part in coding.parts:
                if part.kept:
                    check_finite(layer.tensors[part.name])
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key, tensor in placement.direct.items():
        path, _, name = key.rpartition(".")
        with about(path):
            if path in layers:
                _check_own(layers[path], name, tensor)
            elif key in parameters:  # a buffer may be a mask that holds infinities
                check_finite(tensor)
    for tensor in (*placement.reshaped, *contents.idle.values()):
        with about(tensor.name):
            check_finite(tensor)


def _check_own(layer: QuantizedLinear, name: str, tensor: StoredTensor) -> None:
    # A download that was preallocated and cut short looks like this. Producers give a weight of
    # zeros a positive scale, except in the formats with a table, which has its own check.
    is_telling = name == "weight_scale" and layer.scheme.packing in (None, "int4")
    if is_telling and not tensor.read().float().any():
        raise tensor.error("is all zeros; the file may be incomplete")
    if name == "weight_scale" and layer.scheme.packing == "mxfp4":
        if tensor.read().max() == 0xFF:
            raise tensor.error("holds 255, which stands for NaN")
    # Some of int4's producers give a scale the sign of its group's largest weight.
    elif name.endswith(("_scale", "_scale_2")) and layer.scheme.packing != "int4":
        _check_scale(tensor, may_be_zero=name not in ("input_scale", "weight_scale_2"))
    elif name in layer._storage.constants("meta"):
        if fault := layer._storage.wrong_constant(name, tensor.read()):
            raise tensor.error(f"{fault} for scheme {layer.scheme.name}")
    elif name == layer._storage.codes or tensor.dtype in FLOATS:
        check_finite(tensor)
    else:
        tensor.read()  # decoding refuses what does not fit


def _check_scale(tensor: StoredTensor, may_be_zero: bool) -> None:
    values = tensor.read().float()
    usable = values.isfinite() & (values >= 0 if may_be_zero else values > 0)
    if not usable.all():
        raise tensor.error(f"holds {values[~usable][0].item()}, which is not a usable scale")


def check_finite(tensor: StoredTensor) -> None:
    if 0 in tensor.shape:
        return
    # Reductions only, so that nothing of the tensor's size is allocated.
    if tensor.dtype == "F8_E4M3":
        codes = tensor.read()  # its two NaNs are the bytes 0x7f and 0xff
        finite = codes.view(torch.int8).max() < 0x7F and codes.view(torch.uint8).max() < 0xFF
    elif tensor.dtype in FLOATS:
        finite = torch.stack(torch.aminmax(tensor.read())).isfinite().all()
    else:
        return
    if not finite:
        raise tensor.error("holds NaN or infinity")
