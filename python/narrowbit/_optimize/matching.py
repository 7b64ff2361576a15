"""What a block has to be like before anything may compute in its place."""

import inspect
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from narrowbit._nn import QuantizedLinear
from narrowbit.ops._arguments import FLOAT_DTYPES, dtype_name

IS_SUSPENDED = ContextVar("narrowbit_fusing_is_suspended", default=False)
# transformers leaves the first in place, idle, after one call that asked for hidden states.
_HARMLESS_HOOKS = ("output_capturing_hook", "keeping_tokens_hook")


class MismatchError(Exception):
    """Why a block is left as it is, worded for the report."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise MismatchError(otherwise)


def has_own_forward(module: nn.Module) -> bool:
    """Removing one of accelerate's or diffusers' hooks leaves the class's method behind."""
    own = vars(module).get("forward")
    if own is None:
        return False
    is_bound = getattr(own, "__self__", None) is module
    return not (is_bound and getattr(own, "__func__", None) is type(module).forward)


def stand_in(module: nn.Module, **changes: Any) -> Any:
    """Shares the module's parts, but for `changes`, for its class's forward to run on."""
    other = object.__new__(type(module))
    vars(other).update(vars(module), **changes)
    return other


def classes_of(kind: type) -> list[type]:
    """Those that can say what a module computes."""
    return [base for base in kind.__mro__ if base not in (nn.Module, object)]


def helper_methods(kind: type) -> frozenset[str]:
    """The private methods, which its forward may call."""
    members = (member for base in classes_of(kind) for member in vars(base).items())
    return frozenset(name for name, own in members if name[0] == "_" and inspect.isfunction(own))


def require_plain(block: nn.Module) -> None:
    """Nothing may depend on the calls of the block's parts, and its tensors must stay in place."""
    for name, module in block.named_modules():
        own = vars(module)
        is_offloaded = getattr(own.get("_hf_hook"), "offload", False) or (
            "group_offloading" in getattr(own.get("_diffusers_hook"), "hooks", ())
        )
        require(not is_offloaded, "it is offloaded")
        require("_is_fsdp_managed_module" not in own, "it is sharded")
        require("base_layer" not in module._modules, "it has adapters")
        require(helper_methods(type(module)).isdisjoint(own), "one of its methods was replaced")
        if module is block:
            continue
        require(not has_hooks(module), f"`{name}` has a hook")
        require(not has_own_forward(module), f"`{name}` has a hook or its own forward")
        drops = isinstance(module, nn.Dropout) and module.training and module.p > 0
        require(not drops, "it is in training mode, with dropout")
    parameters = list(block.parameters())
    require(all(type(p) is nn.Parameter for p in parameters), "its tensors are not plain ones")
    devices = {parameter.device for parameter in parameters}
    require(len(devices) == 1, "its tensors are not on one device")
    kind = devices.pop().type
    require(kind in ("cpu", "cuda"), f"its tensors are on the {kind} device")


def has_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__name__", "") not in _HARMLESS_HOOKS for hook in hooks)


def require_linear(layer: Any) -> None:
    kind = type(layer)
    require(kind in (nn.Linear, QuantizedLinear), f"it has a {kind.__name__} for a linear layer")
    if kind is nn.Linear:
        dtype = layer.weight.dtype
        require(dtype in FLOAT_DTYPES, f"its weights are {dtype_name(dtype)}")


def is_plain_call() -> bool:
    """False where something would watch or change the original's operations."""
    return not (
        torch.compiler.is_compiling()
        or IS_SUSPENDED.get()
        or torch._C._is_any_autocast_enabled()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )
