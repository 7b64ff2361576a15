"""Gives one diffusers model our attention.

diffusers' list of back ends is closed, and many of its processors call PyTorch directly. All end in
`scaled_dot_product_attention`, with their masks made ready. So that call is redirected while one
of the model's attention modules runs, in that thread alone.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from narrowbit._attention.drop_in import try_attention

_ROUTES = frozenset({"scaled_dot_product_attention", "dispatch_attention_fn"})


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`narrowbit.attention`, but knowing that a mask here hides a prompt's padding."""
    shared = query, key, value, attn_mask, dropout_p, is_causal
    out = try_attention(*shared, scale, enable_gqa, mask_has_runs=True)
    if out is None:
        return scaled_dot_product_attention(*shared, scale=scale, enable_gqa=enable_gqa)
    return out


class Redirection(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is scaled_dot_product_attention:
            func = _attention
        return func(*args, **(kwargs or {}))


def why_unsupported(model: nn.Module) -> str | None:
    if any(map(calls_pytorch, attention_modules(model).values())):
        return None
    return f"{type(model).__name__} has no attention processor that calls PyTorch's attention"


def switch(model: nn.Module) -> None:
    for module in attention_modules(model).values():
        redirect(module)


def redirect(module: Any) -> None:
    """The change is to the module's class, so it outlasts new processors, hooks and copies."""
    if not is_redirected(module):
        module.__class__ = _redirecting(module.__class__)


def is_redirected(module: nn.Module) -> bool:
    return hasattr(module, "_float_class")


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if callable(_processor(module))}


def _processor(module: nn.Module) -> object:
    return vars(module).get("processor") or module._modules.get("processor")


def calls_pytorch(module: nn.Module) -> bool:
    methods = inspect.getmembers(type(_processor(module)), inspect.isfunction)
    return any(_ROUTES.intersection(inspect.unwrap(own).__code__.co_names) for _, own in methods)


@functools.cache
def _redirecting(base: type[nn.Module]) -> type[nn.Module]:
    """A subclass of the same name, as diffusers and accelerate find modules by it."""

    stock = base.forward  # torch.compile cannot look it up on some of diffusers' classes

    @functools.wraps(stock)
    def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        with Redirection():
            return stock(self, *arguments, **options)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _blank, (base,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_float_class": base}
    return type(base.__name__, (base,), members)


def _blank(base: Any) -> nn.Module:
    """For `pickle`, which cannot find the subclass by its name."""
    return object.__new__(_redirecting(base))
