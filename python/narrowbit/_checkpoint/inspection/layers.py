"""Each linear layer's scheme, size and kernel."""

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel

from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.experts import stackable_layers
from narrowbit._checkpoint.files import StoredTensor
from narrowbit._nn import QuantizedLinear, Scheme
from narrowbit._nn.float_experts import is_float_experts
from narrowbit._nn.float_layers import is_float_linear, weight_of
from narrowbit.ops._arguments import FLOAT_DTYPES, dtype_name

# Decoding and a prompt, which seldom share a kernel.
TOKEN_COUNTS = (1, 1024)
_GROUPED_KERNELS = ("grouped_matmul",) * len(TOKEN_COUNTS)
_FLOAT_KERNELS = ("PyTorch",) * len(TOKEN_COUNTS)


@dataclass(frozen=True)
class LayerFacts:
    scheme: str  # the dtype, for a float layer
    shape: tuple[int, ...]  # [N, K], or a stack of experts' own
    bits: float  # for each weight in the files, with scales and zero points
    kernels: tuple[str, ...]  # for each of TOKEN_COUNTS

    @property
    def is_float(self) -> bool:
        return self.kernels == _FLOAT_KERNELS


def describe_layers(
    model: PreTrainedModel, linear: Iterable[Layer], device: torch.device
) -> dict[str, LayerFacts]:
    """`model` holds no data, and has its quantized layers."""
    held = {layer.names[0]: layer.tensors for layer in linear}
    dtype = model.dtype if model.dtype in FLOAT_DTYPES else torch.float32
    grouped, layers = set(stackable_layers(model)), {}
    for path, module in model.named_modules():
        tensors = [t for name, t in held.get(path, {}).items() if name != "bias"]
        if isinstance(module, QuantizedLinear):
            shape = module.out_features, module.in_features
            kernels = (
                _GROUPED_KERNELS
                if path in grouped
                else _kernels(module.scheme, shape, dtype, device)
            )
            layers[path] = LayerFacts(module.scheme.name, shape, _bits(tensors, shape), kernels)
        elif is_float_linear(module):
            layers[path] = _float_facts(weight_of(module), tensors)
        elif is_float_experts(path, module):
            layers |= _stacked_experts(path, module)
    return layers


def _float_facts(weight: torch.Tensor, tensors: list[StoredTensor]) -> LayerFacts:
    """A weight that is tied or stacked has no tensor of its own, and counts in its dtype."""
    bits = _bits(tensors, weight.shape) if tensors else 8.0 * weight.element_size()
    return LayerFacts(dtype_name(weight.dtype), tuple(weight.shape), bits, _FLOAT_KERNELS)


def _stacked_experts(path: str, module: nn.Module) -> dict[str, LayerFacts]:
    own = module.named_parameters(path, recurse=False)
    return {name: _float_facts(weight, []) for name, weight in own if weight.dim() == 3}


def _bits(tensors: Iterable[StoredTensor], shape: Iterable[int]) -> float:
    total = 0
    for tensor in tensors:
        width = re.search(r"\d+", tensor.dtype)  # as in BF16 and F8_E4M3; BOOL takes a byte
        total += math.prod(tensor.shape) * (int(width[0]) if width else 8)
    return total / max(math.prod(shape), 1)


@functools.cache
def _kernels(
    scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> tuple[str, ...]:
    """The core chooses by addresses as well, so this allocates one layer, and never touches it."""
    layer = QuantizedLinear(*shape[::-1], False, scheme=scheme, device="meta", dtype=dtype)
    layer.to_empty(device=device)
    inputs = (torch.empty(count, shape[1], dtype=dtype, device=device) for count in TOKEN_COUNTS)
    return tuple(layer._storage.kernel(input, layer._parameters) for input in inputs)
