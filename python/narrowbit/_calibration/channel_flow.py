"""Follows the output channels of norms and linear layers through PyTorch's functions.

A tracked tensor has a shadow that names the channel behind each element. An operation that commutes
with a positive factor per channel passes the shadow on. Any other operation, known or not, pins the
channels that it reads: they may not be scaled.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_ELEMENTWISE = {
    *("contiguous", "clone", "detach", "to", "type", "type_as", "float", "half", "bfloat16"),
    *("dropout", "relu", "relu_", "leaky_relu", "neg"),
}
_RESHAPES = {
    "view",
    "reshape",
    "view_as",
    "reshape_as",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
}
_REARRANGEMENTS = {
    *("transpose", "permute", "movedim", "swapaxes", "expand", "repeat", "repeat_interleave"),
    *("__getitem__", "narrow", "select", "index_select", "split", "chunk", "unbind"),
}
# The calls that read values, yet return no tensor. The others that return none read only metadata.
_READS = {
    *("item", "tolist", "numpy", "data_ptr", "equal", "allclose", "untyped_storage"),
    *("__bool__", "__int__", "__float__", "__array__", "__dlpack__", "__setitem__"),
}


class Source:
    """The output of one module, over all of its calls."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self.pinned = torch.zeros(channels, dtype=torch.bool, device=device)


@dataclass(frozen=True)
class Shadow:
    source: Source
    channels: Tensor  # int32, with the tracked tensor's shape

    def pin(self) -> None:
        self.source.pinned[self.channels.to(self.source.pinned.device)] = True

    def columns(self) -> Tensor | None:
        """The channel of each column, if every row agrees."""
        if self.channels.numel() == 0 or self.channels.dim() == 0:
            return None
        first = self.channels[(0,) * (self.channels.dim() - 1)]
        return first.long() if (self.channels == first).all() else None


class ChannelFlow(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.paused = 0  # above 0 inside a module whose effect is known
        self.used: set[int] = set()  # the id of each parameter that was touched
        self.used_in_the_open: set[int] = set()  # and of each that was computed with, unpaused
        self._shadows = WeakIdKeyDictionary()

    def start(self, tensor: Tensor, source: Source) -> None:
        channels = torch.arange(tensor.shape[-1], dtype=torch.int32, device=tensor.device)
        self._shadows[tensor] = Shadow(source, channels.expand(tensor.shape))

    def shadow(self, value: object) -> Shadow | None:
        return self._shadows.get(value) if isinstance(value, Tensor) else None

    def pin(self, values: object) -> None:
        for tensor in tensors_in(values):
            if shadow := self.shadow(tensor):
                shadow.pin()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operands = list(tensors_in((args, kwargs)))
        parameters = {id(tensor) for tensor in operands if isinstance(tensor, torch.nn.Parameter)}
        self.used |= parameters
        name = getattr(func, "__name__", "")
        results = list(tensors_in(result))
        if self.paused or not (results or name in _READS):
            return result
        self.used_in_the_open |= parameters
        carriers = []
        if "out" not in kwargs and all(tensor.is_floating_point() for tensor in results):
            carriers = self._pass_on(name, func, args, kwargs, results)
        # Each occurrence counts: `x * x` carries one and pins the other.
        for carrier in carriers:
            del operands[next(i for i, tensor in enumerate(operands) if tensor is carrier)]
        self.pin(operands)
        return result

    def _pass_on(
        self,
        name: str,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        results: list[Tensor],
    ) -> list[Tensor]:
        """Gives `results` their shadows, and returns the operands that are accounted for."""
        if name in ("cat", "concat") and args:
            return self._pass_through_cat(func, args, kwargs, results[0])
        carrier = self._carrier(name, args, kwargs)
        if (shadow := self.shadow(carrier)) is None:
            return []
        channels = shadow.channels
        if name in _REARRANGEMENTS:
            moved = list(tensors_in(func(channels, *args[1:], **kwargs)))
        elif name in _RESHAPES:
            if results[0].dtype != carrier.dtype:
                return []
            moved = [channels.reshape(results[0].shape)]
        elif name in ("matmul", "bmm", "scaled_dot_product_attention"):
            if (mixed := _after_mixing_rows(channels, args[0], results[0])) is None:
                return []
            moved = [mixed]
        else:
            moved = [channels.to(results[0].device).expand(results[0].shape)]
        for result, own in zip(results, moved, strict=True):
            self._shadows[result] = Shadow(shadow.source, own)
        return [carrier]

    def _carrier(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operand whose factors would reappear in the result, if there is one."""
        if name == "scaled_dot_product_attention":
            return args[2] if len(args) > 2 else kwargs.get("value") if args else None
        if name in ("matmul", "bmm", "mul") and len(args) == 2:
            return args[0] if name == "mul" and not self.shadow(args[1]) else args[1]
        is_division = name == "div" and not kwargs
        if args and (is_division or name in _ELEMENTWISE | _RESHAPES | _REARRANGEMENTS):
            return args[0]
        return None

    def _pass_through_cat(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Tensor,
    ) -> list[Tensor]:
        parts = [part for part in args[0] if part.numel()]  # a new KV cache is an empty tensor
        shadows = [shadow for part in parts if (shadow := self.shadow(part))]
        if len(shadows) < len(parts) or len({shadow.source for shadow in shadows}) != 1:
            return []
        channels = func([shadow.channels for shadow in shadows], *args[1:], **kwargs)
        self._shadows[result] = Shadow(shadows[0].source, channels)
        return parts


def _after_mixing_rows(channels: Tensor, left: Tensor, result: Tensor) -> Tensor | None:
    """The shadow of `weights @ values`, whose rows are weighted sums of the rows of `values`."""
    if left.dim() < 2 or channels.dim() < 2 or channels.numel() == 0:
        return None
    row = channels[..., :1, :]
    if not (channels == row).all():
        return None
    if row.dim() > 2 and row.shape[-3] not in (1, result.shape[-3]):  # grouped heads
        row = row.repeat_interleave(result.shape[-3] // row.shape[-3], dim=-3)
    return row.expand(result.shape)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])
