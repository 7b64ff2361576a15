"""Lays the tensors of several linear layers end to end, so that one product serves them all.

Each parameter keeps its identity, shape and values. It gets a storage object of its own over its
part of the common memory, so whatever saves or copies it sees an ordinary tensor.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit._nn import QuantizedLinear
from narrowbit._nn.storage.eight_bit import EightBitStorage
from narrowbit._nn.storage.int4 import Int4Storage
from narrowbit._nn.storage.table import TableStorage
from narrowbit.ops._arguments import BLOCK_SIZE

# The tensors whose first dimension follows the output's rows. The layers agree on all others.
_BY_ROW = ("weight", "weight_packed", "weight_scale", "weight_zero_point", "bias")
# Keeps each layer's columns of the product on a multiple of 16 bytes.
_ROW_MULTIPLE = 8


class Whole(dict[str, Any]):
    """The tensors of the one layer that several make up. Only their parameters keep it alive."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self._layers = [weakref.ref(layer) for layer in layers]

    def serves_others(self, layers: Sequence[nn.Linear]) -> bool:
        """Whether it is intact, and has a layer that is not among these."""
        own = [layer() for layer in self._layers]
        is_intact = all(layer is not None and _whole_of(layer.weight) is self for layer in own)
        return is_intact and not set(own) <= set(layers)


def mergeable_runs(layers: Sequence[nn.Linear]) -> list[list[nn.Linear]]:
    """Splits the layers, in order, wherever one product would not be exact."""
    tensors = [tensor for layer in layers for tensor in layer.parameters()]
    if len(set(map(id, tensors))) < len(tensors):
        return [[layer] for layer in layers]
    runs: list[list[nn.Linear]] = []
    last = None
    for layer in layers:
        kind = None if len(layers) == 1 or _is_taken(layer, layers) else _kind(layer)
        if kind is None or kind != last:
            runs.append([])
        runs[-1].append(layer)
        last = kind
    return runs


def merge(layers: Sequence[nn.Linear]) -> Whole:
    """For one of `mergeable_runs`. Layers that are merged already are not copied again."""
    names = [name for name in _BY_ROW if layers[0]._parameters.get(name) is not None]
    parts = {name: [layer.get_parameter(name) for layer in layers] for name in names}
    whole = _whole_of(layers[0].weight)
    if whole is None or not all(_make_up(whole.get(name), parts[name]) for name in names):
        whole = Whole(layers)
        with torch.inference_mode(layers[0].weight.is_inference()), torch.no_grad():
            for name in names:
                whole[name] = _join(parts[name], whole)
    for name, tensor in layers[0]._parameters.items():
        if name not in names:
            whole[name] = None if tensor is None else tensor.detach()
    return whole


def separate(layer: nn.Linear) -> None:
    """A layer whose partners were replaced would otherwise keep their memory in use."""
    for tensor in layer.parameters():
        if (whole := _whole_of(tensor)) is None:
            continue
        if _is_shared(tensor):  # which has moved it to memory of its own
            del vars(tensor.untyped_storage())["_whole"]
        elif not whole.serves_others([layer]):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()


def _whole_of(tensor: Tensor) -> Whole | None:
    return getattr(tensor.untyped_storage(), "_whole", None)


def _is_shared(tensor: Tensor) -> bool:
    """With other processes."""
    return tensor.is_cpu and tensor.untyped_storage().is_shared()


def _is_taken(layer: nn.Linear, layers: Sequence[nn.Linear]) -> bool:
    """Two blocks that share a layer would take it from each other on every call."""
    wholes = map(_whole_of, layer.parameters())
    return any(whole is not None and whole.serves_others(layers) for whole in wholes)


def _kind(layer: nn.Linear) -> Hashable | None:
    """Equal for layers that can be merged, and None for one that has to run alone."""
    tensors = dict(layer.named_parameters())
    if layer.out_features % _ROW_MULTIPLE or layer.weight.numel() == 0 or _is_shared(layer.weight):
        return None
    layout = [(name, t.dtype, t.device, t.is_inference()) for name, t in tensors.items()]
    if not isinstance(layer, QuantizedLinear):
        return layer.in_features, *layout
    # Equal static scales can come to differ without a trace.
    if layer.scheme.activations == "static" or not _ends_on_whole_scales(layer):
        return None
    return layer.in_features, layer.scheme, *layout


def _ends_on_whole_scales(layer: QuantizedLinear) -> bool:
    scheme, storage = layer.scheme, type(layer._storage)
    if storage is EightBitStorage:
        is_cut = scheme.granularity == "block" and layer.out_features % BLOCK_SIZE
        return scheme.granularity != "tensor" and not is_cut
    if storage is TableStorage:
        # Nested scales have an offset for each layer, and unpacked they would add an eighth.
        size = layer.out_features * layer.in_features
        return not scheme.nested and size % scheme.group_size == 0
    return storage is Int4Storage and not scheme.reordered


def _make_up(joined: Tensor | None, parts: Sequence[Tensor]) -> bool:
    if joined is None:
        return False
    address = joined.data_ptr()
    for part in parts:
        if (part.data_ptr(), part.dtype) != (address, joined.dtype) or not part.is_contiguous():
            return False
        address += part.nbytes
    return address == joined.data_ptr() + joined.nbytes


def _join(parts: Sequence[Tensor], whole: Whole) -> Tensor:
    joined = parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]))
    start = 0
    for part in parts:
        memory = joined.untyped_storage()[start : start + part.nbytes]
        memory._whole = whole
        part.data = part.new_empty(0).set_(memory).view(part.shape).copy_(part)
        start += part.nbytes
    return joined
