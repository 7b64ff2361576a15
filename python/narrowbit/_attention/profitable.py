"""Where 8-bit attention, with its quantization, is faster than PyTorch's."""

from typing import TypeVar, cast

import torch
from torch import Tensor

from narrowbit._attention import hopper_times
from narrowbit._library import native

_Function = TypeVar("_Function")


def _constant_when_compiled(function: _Function) -> _Function:
    return cast(_Function, torch.compiler.assume_constant_result(function))


def is_faster(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype,
    is_causal: bool,
    *,
    mask_has_runs: bool = False,
) -> bool:
    """For [..., tokens, channels] tensors that are not yet checked, nor cast to `dtype`.

    `mask_has_runs` says that the mask hides long runs of keys, as padding and windows do.
    """
    queries, keys = query.shape[-2], key.shape[-2]
    if query.is_cuda:
        # An additive mask is usually a dense bias, which PyTorch's kernels read faster.
        if queries < 512 or keys < 512 or query.shape[-1] == 0 or not _is_boolean_or_absent(mask):
            return False
        # A tile that is partly hidden takes us 2.6 times as long, and a mask may have no others.
        if mask is not None and not mask_has_runs and query.shape[-1] <= 192:
            return False
        multiprocessors = _hopper_multiprocessors(query.device.index)
        call = hopper_times.Call(
            heads=query.numel() // (queries * query.shape[-1]),
            queries=queries,
            keys=keys,
            head_size=max(query.shape[-1], value.shape[-1]),
            key_and_value_elements=key.numel() + value.numel(),
            is_causal=bool(is_causal),
        )
        return multiprocessors > 0 and hopper_times.ours(
            call, multiprocessors
        ) < hopper_times.pytorchs(call, dtype.itemsize, multiprocessors)
    # Fewer queries do not pay for quantizing the keys and values, nor less work for the call.
    return (
        queries >= 64
        and keys >= 64
        and query.numel() * keys >= 2**23
        and _cpu_is_faster(dtype.itemsize)
    )


def _is_boolean_or_absent(mask: Tensor | None) -> bool:
    return mask is None or (isinstance(mask, Tensor) and mask.dtype == torch.bool)


@_constant_when_compiled
def _hopper_multiprocessors(index: int) -> int:
    """0 on any other GPU."""
    if gpu_path(index) != "sm90":
        return 0
    return int(torch.cuda.get_device_properties(index).multi_processor_count)


@_constant_when_compiled
def _cpu_is_faster(itemsize: int) -> bool:
    """With AMX, which our kernels do not use, PyTorch has a matrix unit for 16-bit floats."""
    if itemsize == 2 and torch.cpu._is_amx_tile_supported():
        return False
    return native.cpu_info()["active_isa"] != "portable"


@_constant_when_compiled
def gpu_path(index: int) -> str:
    """Which kernels this GPU runs; "unsupported" too if none were built."""
    gpus = native.cuda_info()["devices"]
    return gpus[index]["path"] if index < len(gpus) else "unsupported"
