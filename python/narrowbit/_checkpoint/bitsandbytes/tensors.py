"""Translates between a layer's tensors in the files and those of `QuantizedLinear`."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from narrowbit._checkpoint.coding import Coding
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.files import DTYPES, StoredTensor
from narrowbit._nn import QuantizedLinear
from narrowbit._nn.schemes import GROUP_SIZES, Scheme, four_bit_scheme
from narrowbit.compat._quant_state import QUANT_TYPES, QuantState
from narrowbit.ops._four_bit import NESTED_BLOCK_SIZE

_STORED_NAMES = {
    "weight_scale": "weight.absmax",
    "weight_table": "weight.quant_map",
    "weight_nested_scale": "weight.nested_absmax",
    "weight_nested_table": "weight.nested_quant_map",
}
# With a packing appended, the name of a tensor that holds the bytes of a JSON object.
_STATE = "weight.quant_state.bitsandbytes__"
_STATE_KEYS = ("quant_type", "blocksize", "dtype", "shape")
_NESTED_STATE_KEYS = ("nested_blocksize", "nested_dtype", "nested_offset")
_MAX_STATE_BYTES = 4096
_FP32_MAX = torch.finfo(torch.float32).max


def stored_coding(layer: Layer) -> Coding | None:
    names = [name for name in layer.tensors if name.startswith(_STATE)]
    if not names:
        if strays := [t for name, t in layer.tensors.items() if name.startswith("weight.")]:
            raise strays[0].error(f"needs a tensor {layer.names[-1]}.{_STATE}*, which is missing")
        return None
    tensor = layer.tensors[names[0]]
    state = _read_state(tensor)
    nested = "nested_offset" in state
    keys = _STATE_KEYS + _NESTED_STATE_KEYS if nested else _STATE_KEYS
    if unknown := state.keys() - keys:
        raise tensor.error(f"has {min(unknown)}, but takes only {', '.join(keys)}")

    def require(key: str, *needed: object) -> None:
        if state.get(key) not in needed:
            choices = " or ".join(map(repr, needed))
            raise tensor.error(f"has {key} {state.get(key)!r}, but needs {choices}")

    require("quant_type", *QUANT_TYPES)
    require("quant_type", names[0].removeprefix(_STATE))
    require("blocksize", *GROUP_SIZES)
    require("shape", list(layer.shape))
    if nested:
        require("nested_blocksize", NESTED_BLOCK_SIZE)
        require("nested_dtype", "float32")
        offset = state["nested_offset"]
        if type(offset) not in (int, float) or not 0 <= offset <= _FP32_MAX:
            raise tensor.error(f"has nested_offset {offset!r}, which is not a usable scale")
    return TableCoding(four_bit_scheme(state["quant_type"], int(state["blocksize"]), nested=nested))


class TableCoding(Coding):
    """Has no parts, as one JSON text stands for several of the layer's tensors."""

    def to_layer(self, layer: Layer, wanted: Mapping[str, Tensor]) -> dict[str, StoredTensor]:
        scheme, tensors = self.scheme, dict(layer.tensors)
        if taken := tensors.keys() & {*_STORED_NAMES, "weight_nested_offset"}:
            raise tensors[min(taken)].error("is stray: bitsandbytes' format has no such tensor")
        state = tensors.pop(f"{_STATE}{scheme.packing}")
        for name, stored_name in _STORED_NAMES.items():
            if stored_name in tensors:
                tensors[name] = tensors.pop(stored_name)
            elif scheme.nested or "nested" not in name:
                raise state.error(
                    f"needs a tensor {layer.names[-1]}.{stored_name}, which is missing"
                )
        if scheme.nested:
            tensors["weight_nested_offset"] = replace(
                state, dtype="F32", shape=(1,), decode=_offset
            )
        # With bnb_4bit_quant_storage, the same bytes pass for another dtype.
        if (codes := tensors.get("weight")) and codes.dtype != "U8" and codes.dtype in DTYPES:
            size = math.prod(codes.shape) * DTYPES[codes.dtype].itemsize
            if codes.shape[1:] == (1,):
                tensors["weight"] = replace(codes, dtype="U8", shape=(size, 1), decode=_as_bytes)
        return tensors

    def to_files(
        self,
        layer: QuantizedLinear,
        tensors: Mapping[str, Tensor],
        kept: Mapping[str, Tensor],
        dtype: torch.dtype,
    ) -> dict[str, Tensor]:
        scheme, shape = layer.scheme, (layer.out_features, layer.in_features)
        scales, table = tensors["weight_scale"], tensors["weight_table"]
        state = QuantState(scales, shape, table, scheme.group_size, scheme.packing, dtype)
        if scheme.nested:
            state.offset = tensors["weight_nested_offset"]
            state.state2 = QuantState(
                tensors["weight_nested_scale"],
                code=tensors["weight_nested_table"],
                blocksize=NESTED_BLOCK_SIZE,
                dtype=torch.float32,
            )
        stored = {f"weight.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
        return {"weight": tensors["weight"], **stored}


def coding(layer: Layer, scheme: Scheme) -> Coding:
    return TableCoding(scheme)


def _read_state(tensor: StoredTensor) -> dict[str, Any]:
    if tensor.dtype != "U8" or len(tensor.shape) != 1 or tensor.shape[0] > _MAX_STATE_BYTES:
        raise tensor.error(
            f"is {tensor.dtype} {list(tensor.shape)}, but needs to be a short JSON text in U8"
        )
    try:
        state = _parsed(tensor.read())
    except (ValueError, RecursionError) as error:
        raise tensor.error(f"is not valid JSON: {error}") from None
    if not isinstance(state, dict):
        raise tensor.error(f"must hold a JSON object, not a {type(state).__name__}")
    return state


def _parsed(text: Tensor) -> Any:
    return json.loads(bytes(text.tolist()))


def _offset(state: Tensor) -> Tensor:
    return torch.tensor([_parsed(state)["nested_offset"]], dtype=torch.float32, device="cpu")


def _as_bytes(codes: Tensor) -> Tensor:
    return codes.flatten().view(torch.uint8)[:, None]
