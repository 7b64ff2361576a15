"""Ways into a model's run, all undone afterwards."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from narrowbit._attention.drop_in import attention, try_attention

_ATTENTION_SIGNATURE = inspect.signature(attention)


@contextmanager
def wrapped_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls `wrapper(forward, *args, **kwargs)` in the place of the module's `forward`."""
    own = vars(module).get("forward")
    vars(module)["forward"] = functools.partial(wrapper, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@dataclass(frozen=True)
class AttentionCall:
    operands: tuple[Tensor, ...]  # the query, the key and the value
    options: tuple[Any, ...]  # the rest of `narrowbit.attention`'s arguments

    def on(self, *operands: Tensor) -> "AttentionCall":
        return replace(self, operands=operands)

    def in_float(self) -> Tensor:
        arguments: list[Any] = [*self.operands, *self.options]
        keywords: dict[str, Any] = dict(
            zip(_ATTENTION_SIGNATURE.parameters, arguments, strict=True)
        )
        return scaled_dot_product_attention(**keywords)

    def in_int8(self, *, force: bool = False) -> Tensor | None:
        """None where a switched block would call PyTorch."""
        arguments: list[Any] = [*self.operands, *self.options]
        return try_attention(*arguments, mask_has_runs=True, force=force)


AttentionTap = Callable[[AttentionCall, Tensor], Tensor]  # gets the result, and gives one


def tapped_attention(block: nn.Module, tap: AttentionTap) -> AbstractContextManager[None]:
    def wrapper(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _AttentionMode(tap):
            return forward(*args, **kwargs)

    return wrapped_forward(block, wrapper)


class _AttentionMode(TorchFunctionMode):
    def __init__(self, tap: AttentionTap) -> None:
        super().__init__()
        self._tap = tap

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not scaled_dot_product_attention:
            return result
        bound = _ATTENTION_SIGNATURE.bind(*args, **(kwargs or {}))
        bound.apply_defaults()
        return self._tap(AttentionCall(bound.args[:3], bound.args[3:]), result)
