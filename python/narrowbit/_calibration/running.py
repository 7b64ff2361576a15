"""The conditions under which calibration runs a model, all undone afterwards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = {"linear", "addmm", "matmul", "bmm", "baddbmm", "scaled_dot_product_attention"}


@contextmanager
def evaluating(model: nn.Module, *, widen: bool = True) -> Iterator[None]:
    """Eval mode, no gradients, no compiled code (which would miss hooks), and a private RNG.

    With `widen`, 16-bit CPU tensors are multiplied in fp32.
    """
    modes = {module: module.training for module in model.modules()}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(forked_rng(model))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if widen:
            stack.enter_context(widening(model))
        try:
            model.eval()
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def widening(model: nn.Module) -> AbstractContextManager[Any]:
    return _WideProducts() if any(map(_is_cpu_half, model.parameters())) else nullcontext()


def forked_rng(model: nn.Module) -> AbstractContextManager[None]:
    devices = {tensor.device.index for tensor in model.parameters() if tensor.is_cuda}
    return torch.random.fork_rng(devices=sorted(devices))


def _is_cpu_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _HALVES and value.is_cpu


class _WideProducts(TorchFunctionMode):
    """Multiplies 16-bit CPU tensors in fp32, which most CPUs do many times faster."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_product = getattr(func, "__name__", "") in _PRODUCTS and "out" not in kwargs
        if not (is_product and args and _is_cpu_half(args[0])):
            return func(*args, **kwargs)

        def widened(value: Any) -> Any:
            return value.float() if _is_cpu_half(value) else value

        result = func(*map(widened, args), **{key: widened(kwargs[key]) for key in kwargs})
        return result.to(args[0].dtype)
