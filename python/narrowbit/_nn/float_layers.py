"""One view of the float layers that can be quantized: `nn.Linear` and transformers' `Conv1D`."""

import sys
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from narrowbit._nn.schemes import Scheme
from narrowbit.ops._arguments import FLOAT_DTYPES


def _base_class(module: object) -> type[nn.Module] | None:
    # A Conv1D exists only once its module is imported, and importing it here would take seconds.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return next((base for base in (nn.Linear, conv1d) if isinstance(module, base)), None)


def is_float_linear(module: object) -> bool:
    is_quantized = isinstance(getattr(module, "scheme", None), Scheme)
    return _base_class(module) is not None and not is_quantized


def weight_of(layer: nn.Module) -> Tensor:
    """The weight as an [out_features, in_features] view."""
    weight = cast(Tensor, layer.weight).detach()
    return weight if isinstance(layer, nn.Linear) else weight.T


def dense_weight_of(layer: nn.Module) -> Tensor:
    """`weight_of`, copied if it is transposed: the kernels are far faster on contiguous rows."""
    return weight_of(layer).contiguous()


def bias_of(layer: nn.Module) -> Tensor | None:
    return None if layer.bias is None else cast(Tensor, layer.bias).detach()


def is_finite(weight: Tensor) -> bool:
    """Allocates nothing of the weight's size."""
    return weight.numel() == 0 or bool(torch.stack(weight.aminmax()).isfinite().all())


def conversion_obstacle(layer: nn.Module) -> str | None:
    """Why the weight and bias of a float linear layer are not enough to stand in for it."""
    base = _base_class(layer)
    assert base is not None
    patched = "forward" in vars(layer) and not hasattr(layer, "_hf_hook")
    if type(layer).forward is not base.forward or patched:
        return "it has its own forward"
    if is_parametrized(layer) or "weight" not in layer._parameters:
        return "its weight is computed from other tensors"
    if layer._parameters.keys() - {"weight", "bias"} or layer._buffers or layer._modules:
        return "it holds more than a weight and a bias"
    if isinstance(layer.weight, nn.UninitializedParameter):
        return "its weight is not initialized"
    weight = weight_of(layer)
    if type(weight) is not Tensor:
        return f"its weight is a {type(weight).__name__}, not a plain tensor"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}, not float16, bfloat16 or float32"
    return None
