"""What users of transformers expect of a quantized model, and it does not provide.

Both are set on its base classes, and change nothing for a float model. On an instance they would
be a reference cycle, or an attribute that breaks the config's JSON.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

_PROBES = (torch.float16, torch.float32)  # any cast changes at least one


class _LoadDtype:
    """`config._pre_quantization_dtype`, which transformers 4 used to set."""

    def __get__(self, config: Any, owner: type) -> Any:
        if not getattr(config, "_is_quantized", False):
            raise AttributeError(f"a float model's {owner.__name__} has no _pre_quantization_dtype")
        # save_pretrained leaves the dtype's name there.
        return getattr(torch, config.dtype) if isinstance(config.dtype, str) else config.dtype


def _apply(model: PreTrainedModel, fn: Callable[[Tensor], Tensor], *more: Any, **named: Any) -> Any:
    """Every cast comes this way, before it has changed any tensor."""
    if getattr(getattr(model, "hf_quantizer", None), "refuses_casts", False):
        probes = (torch.empty(0, dtype=dtype, device="cpu") for dtype in _PROBES)
        if any(fn(probe).dtype != probe.dtype for probe in probes):
            raise ValueError(
                "a model from a Quark checkpoint cannot be cast; load it again with that `dtype`"
            )
    return super(PreTrainedModel, model)._apply(fn, *more, **named)


def install() -> None:
    PreTrainedConfig._pre_quantization_dtype = _LoadDtype()  # type: ignore[attr-defined]
    PreTrainedModel._apply = _apply  # type: ignore[method-assign, assignment]
