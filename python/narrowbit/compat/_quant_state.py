"""bitsandbytes' description of a packed tensor, and its form in a checkpoint."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from narrowbit.ops._arguments import FLOAT_DTYPES, choice, dtype_name
from narrowbit.ops._four_bit import FourBitFormat

QUANT_TYPES: tuple[FourBitFormat, ...] = ("nf4", "fp4")
_FROM_DICT = "QuantState.from_dict"
_DTYPE_NAMES = [dtype_name(dtype) for dtype in FLOAT_DTYPES]
_JSON_PREFIX = "bitsandbytes__"
_KEYS = {"quant_type", "absmax", "blocksize", "quant_map", "dtype", "shape"}
_NESTED_KEYS = {f"nested_{key}" for key in ("absmax", "blocksize", "quant_map", "dtype", "offset")}


class QuantState:
    """The scales of a packed tensor, with the shape and dtype that it had.

    Under double quantization `absmax` holds bytes, which `state2` and `offset` decode.
    """

    def __init__(
        self,
        absmax: Tensor,
        shape: Sequence[int] | None = None,
        code: Tensor | None = None,
        blocksize: int | None = None,
        quant_type: str | None = None,
        dtype: torch.dtype | None = None,
        offset: Tensor | float | None = None,
        state2: "QuantState | None" = None,
    ) -> None:
        self.absmax = absmax
        self.shape = shape
        self.code = code
        self.blocksize = blocksize
        self.quant_type = quant_type
        self.dtype = dtype
        self.offset = offset
        self.state2 = state2

    @property
    def nested(self) -> bool:
        return self.state2 is not None

    def __getitem__(self, index: int | slice) -> Any:
        nesting = [self.offset, self.state2] if self.nested else None
        items = [self.absmax, self.shape, self.dtype, self.blocksize, nesting, self.quant_type]
        return items[index]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantState):
            return NotImplemented
        ours, theirs = self.as_dict(), other.as_dict()
        return ours.keys() == theirs.keys() and all(_equal(ours[key], theirs[key]) for key in ours)

    def to(self, device: torch.device | str | int) -> Self:
        """Moves the tensors, in place."""
        target = torch.device(device)  # `Tensor.to` would take a dtype too, and round the scales
        for name in ("absmax", "code", "offset", "state2"):
            value = getattr(self, name)
            if hasattr(value, "to"):
                setattr(self, name, value.to(target))
        return self

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        """With `packed`, only tensors: the other entries become the bytes of a JSON object."""
        entries: dict[str, Any] = {
            "quant_type": self.quant_type,
            "absmax": self.absmax,
            "blocksize": self.blocksize,
            "quant_map": self.code,
            "dtype": dtype_name(self.dtype),
            "shape": None if self.shape is None else tuple(self.shape),
        }
        if self.state2 is not None:
            entries |= {
                "nested_absmax": self.state2.absmax,
                "nested_blocksize": self.state2.blocksize,
                # States may share one table, and safetensors refuses shared tensors.
                "nested_quant_map": None if self.state2.code is None else self.state2.code.clone(),
                "nested_dtype": dtype_name(self.state2.dtype),
                "nested_offset": None if self.offset is None else float(self.offset),
            }
        if not packed:
            return entries
        choice("QuantState.as_dict", "quant_type", self.quant_type, QUANT_TYPES)
        tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
        text = json.dumps({key: value for key, value in entries.items() if key not in tensors})
        data = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
        return tensors | {f"quant_state.{_JSON_PREFIX}{self.quant_type}": data}

    @classmethod
    def from_dict(cls, qs_dict: Mapping[str, Any], device: torch.device | str | int) -> Self:
        """Reads either form of `as_dict`. Dotted prefixes of the keys are ignored."""
        entries = _unpacked(qs_dict)
        needed = _KEYS | _NESTED_KEYS if entries.keys() & _NESTED_KEYS else _KEYS
        for fault, keys in (
            ("lacks", needed - set(entries)),
            ("has unknown", set(entries) - needed),
        ):
            if keys:
                raise ValueError(f"{_FROM_DICT}: `qs_dict` {fault} {', '.join(sorted(keys))}")
        choice(_FROM_DICT, "quant_type", entries["quant_type"], QUANT_TYPES)
        state = cls(**_level(entries, ""))
        state.quant_type = entries["quant_type"]
        state.shape = None if entries["shape"] is None else _converted(entries, "shape", torch.Size)
        if "nested_offset" in entries:
            offset = _converted(entries, "nested_offset", float)
            state.offset = torch.tensor(offset, dtype=torch.float32)
            state.state2 = cls(**_level(entries, "nested_"))
        return state.to(device)


def _equal(ours: object, theirs: object) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return ours.dtype == theirs.dtype and torch.equal(ours, theirs.to(ours.device))
    return type(ours) is type(theirs) and ours == theirs


def _unpacked(qs_dict: Mapping[str, Any]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in qs_dict.items():
        name = key.rpartition(".")[2]
        found = _parsed(key, value) if name.startswith(_JSON_PREFIX) else {name: value}
        if repeated := entries.keys() & found.keys():
            raise ValueError(
                f"{_FROM_DICT}: `qs_dict` has {min(repeated)} twice, but needs one tensor's state"
            )
        entries |= found
    return entries


def _level(entries: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The arguments that a state and its nested state both have."""
    dtype_key = f"{prefix}dtype"
    return {
        "absmax": entries[f"{prefix}absmax"],
        "code": entries[f"{prefix}quant_map"],
        "blocksize": entries[f"{prefix}blocksize"],
        "dtype": FLOAT_DTYPES[choice(_FROM_DICT, dtype_key, entries[dtype_key], _DTYPE_NAMES)],
    }


def _parsed(key: str, data: Tensor) -> dict[str, Any]:
    try:
        return {**json.loads(bytes(data.tolist()))}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"{_FROM_DICT}: `{key}` needs to be the bytes of a JSON object") from None


def _converted(entries: dict[str, Any], key: str, kind: type) -> Any:
    try:
        return kind(entries[key])
    except (TypeError, ValueError):
        raise ValueError(
            f"{_FROM_DICT}: `{key}` is {entries[key]!r}, but needs to be a {kind.__name__}"
        ) from None
