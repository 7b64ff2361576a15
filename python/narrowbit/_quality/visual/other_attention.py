"""Runs a model on another of PyTorch's attention kernels than its usual one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_BACK_ENDS = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
)


class OtherAttention(TorchFunctionMode):
    """Forbids, call by call, the kernel that PyTorch would choose.

    Any fixed kernel would be the usual one for some masks or devices, and give a floor of zero.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_switched = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention:
            usual = SDPBackend(torch._fused_sdp_choice(*args, **kwargs))
            if usual != SDPBackend.MATH:  # which is chosen only when nothing else can run
                self.has_switched = True
                with sdpa_kernel([other for other in _BACK_ENDS if other != usual]):
                    return function(*args, **kwargs)
        return function(*args, **kwargs)
