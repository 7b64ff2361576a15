"""One projection of every expert, in the 3-D tensors that the grouped matmul takes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._nn.linear import QuantizedLinear, frozen
from narrowbit._nn.schemes import Scheme
from narrowbit._nn.storage.eight_bit import EightBitStorage
from narrowbit.ops import _core
from narrowbit.ops._arguments import BLOCK_SIZE

_log = logging.getLogger("narrowbit")


def can_stack(layers: Sequence[nn.Module]) -> bool:
    """A static scale, a zero point or a 4-bit code needs the kernels of single layers."""
    first = layers[0]
    return all(
        type(layer) is QuantizedLinear
        and type(layer._storage) is EightBitStorage
        and layer.scheme == first.scheme
        and layer.scheme.activations != "static"
        and layer.weight.device == first.weight.device
        for layer in layers
    )


def routes_by_expert(expert_ids: Tensor, experts: int) -> Iterator[tuple[int, Tensor]]:
    """Each chosen expert, and its places in the flattened ids. This waits for the device."""
    ids, places = expert_ids.flatten().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device)).tolist()
    for expert in range(experts):
        if starts[expert] < starts[expert + 1]:
            yield expert, places[starts[expert] : starts[expert + 1]]


class ExpertStack(nn.Module):
    """Holds a copy of `experts`: for each, layers of one shape whose outputs follow each other."""

    def __init__(self, experts: Sequence[Sequence[QuantizedLinear]]) -> None:
        super().__init__()
        layers = [layer for parts in experts for layer in parts]
        self.scheme = layers[0].scheme
        self.parts = len(experts[0])
        self.part_shape = (layers[0].out_features, layers[0].in_features)
        rows = self.part_shape[0]
        # The grouped matmul shares a scale only among the rows of a whole block.
        shared = {"tensor": rows, "block": BLOCK_SIZE}.get(self.scheme.granularity, 1)
        has_whole_blocks = self.scheme.granularity == "block" and rows % BLOCK_SIZE == 0
        self._scale_copies = 1 if has_whole_blocks else shared

        codes = torch.stack([layer.weight.detach().view(torch.uint8) for layer in layers])
        scales = torch.stack([torch.atleast_2d(layer.weight_scale.detach()) for layer in layers])
        scales = scales.repeat_interleave(self._scale_copies, dim=1)[:, :rows]
        self.codes = frozen(codes.view(len(experts), -1, codes.shape[2]).view(self.scheme.dtype))
        self.scales = frozen(scales.reshape(len(experts), -1, scales.shape[2]).contiguous())

    def forward(self, input: Tensor, expert_ids: Tensor) -> Tensor:
        """Takes [tokens, K] and ids [tokens] or [tokens, routes]. Returns [*ids.shape, N]."""
        arguments = input, expert_ids, self.codes, self.scales, self.scheme
        if torch.is_grad_enabled() and input.requires_grad:
            out: Tensor = _StraightThrough.apply(*arguments)
            return out
        return _multiply(*arguments)

    def empty_part(self) -> QuantizedLinear:
        rows, columns = self.part_shape
        return QuantizedLinear(columns, rows, False, scheme=self.scheme, device="meta")

    def part_tensors(self) -> Iterator[dict[str, Tensor]]:
        """The state of each layer that the stack was made from, in order. Codes are not copied."""
        count, empty = len(self.codes) * self.parts, self.empty_part()
        codes = self.codes.detach().reshape(count, *self.part_shape)
        scales = self.scales.detach().reshape(count, -1, self.scales.shape[2])
        for own_codes, own_scales in zip(codes, scales[:, :: self._scale_copies], strict=True):
            yield {
                "weight": _with_own_storage(own_codes),
                "weight_scale": own_scales.reshape(empty.weight_scale.shape).clone(),
            }

    def extra_repr(self) -> str:
        return f"shape={list(self.codes.shape)}, scheme={self.scheme.name}"

    def __getstate__(self) -> dict[str, Any]:
        """Holds the codes as bytes, since `pickle` cannot restore an FP8 tensor."""
        state: dict[str, Any] = super().__getstate__()
        state["_parameters"] = {**self._parameters, "codes": self.codes.view(torch.uint8)}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.codes = frozen(self.codes.view(self.scheme.dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets codes and scales follow a move, but not a cast."""

        def keeping_bits(tensor: Tensor) -> Tensor:
            sample = fn(tensor.new_empty(0))
            return fn(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

        super()._apply(keeping_bits, recurse)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Loads nothing unless both tensors fit: new codes under old scales would be garbage."""
        faults = [
            f"`{prefix}{name}` is {given.dtype} {list(given.shape)}, "
            f"but needs to be {own.dtype} {list(own.shape)} for scheme {self.scheme.name}"
            for name, own in self.named_parameters()
            if isinstance(given := state_dict.get(prefix + name), Tensor)
            and (given.dtype, given.shape) != (own.dtype, own.shape)
        ]
        error_messages = rest[-1]
        error_messages.extend(faults)
        if not faults:
            super()._load_from_state_dict(state_dict, prefix, *rest)


def _with_own_storage(view: Tensor) -> Tensor:
    """The same bytes. `save_pretrained` would copy all views of one storage, and all at once."""
    if view.is_meta:
        return view
    view = view.contiguous()
    start = int(view.storage_offset())
    memory = view.untyped_storage()[start : start + view.numel()]
    return view.new_empty(0).set_(memory, 0, view.shape, view.stride())


def _multiply(input: Tensor, ids: Tensor, codes: Tensor, scales: Tensor, scheme: Scheme) -> Tensor:
    tokens: tuple[Tensor, Tensor | None] = input, None
    if scheme.activations == "token":
        tokens = ops.quantize_per_token(input, scheme.dtype)
    elif scheme.activations == "group":
        tokens = ops.quantize_per_group(input, scheme.dtype)
    if not _core.is_traced() and _log.isEnabledFor(logging.DEBUG):
        kernel = ops.grouped_matmul_kernel(*tokens, codes, scales, ids, out_dtype=input.dtype)
        _log.debug("grouped_matmul %s x %s: %s", list(input.shape), list(codes.shape), kernel)
    return ops.grouped_matmul(*tokens, codes, scales, ids, out_dtype=input.dtype)


class _StraightThrough(torch.autograd.Function):
    """As in `ops.linear`, the gradient is that of the decoded weight and an unrounded input."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, ids: Tensor, codes: Tensor, scales: Tensor, scheme: Scheme
    ) -> Tensor:
        ctx.save_for_backward(ids, codes, scales)
        return _multiply(input.detach(), ids, codes, scales, scheme)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, codes, scales = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        by_route = rows.new_zeros(len(rows), codes.shape[2])
        for expert, places in routes_by_expert(ids, len(codes)):
            weight = ops.dequantize(codes[expert], scales[expert], grad.dtype)
            by_route[places] = (rows[places] @ weight).to(grad.dtype)
        by_token = by_route.unflatten(0, ids.shape).sum(1) if ids.dim() == 2 else by_route
        return by_token, None, None, None, None
