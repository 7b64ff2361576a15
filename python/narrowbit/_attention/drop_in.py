"""`narrowbit.attention`. What our kernel cannot take goes to PyTorch, bad input included."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention

from narrowbit import ops
from narrowbit._attention import forcing, profitable
from narrowbit.ops._arguments import FLOAT_DTYPES

MAX_HEAD_SIZE = 256
# Any other subclass, such as a sharded tensor or a causal bias, gives attention its own meaning.
_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_is_compiling = torch.compiler.is_compiling
_log = logging.getLogger("narrowbit")


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with 8-bit products where they pay.

    It calls PyTorch's own where that is faster, and for dropout, gradients and whatever else the
    8-bit kernel lacks. The "narrowbit" logger says which ran, and why, at the debug level.
    """
    out = try_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if out is not None:
        return out
    return scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def try_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
    *,
    mask_has_runs: bool = False,
    force: bool = False,
) -> Tensor | None:
    """Our kernel's result, or None if PyTorch's should run. With `force`, speed is no reason."""
    if not (_is_plain(query) and _is_plain(key) and _is_plain(value)):
        return _decline("the query, the key or the value is not a plain tensor of tokens")
    dtype = _autocast_dtype(query)
    pays = force or profitable.is_faster(
        query, key, value, mask, dtype, is_causal, mask_has_runs=mask_has_runs
    )
    if not (pays or forcing.is_forced()):
        return _decline("8 bits would be slower")
    if reason := _why_not_these_tensors(query, key, value, mask) or _why_not_these_options(
        mask, dropout, is_causal, scale, grouped
    ):
        return _decline(reason)
    leading = _leading_shape(query, key, value, mask, grouped)
    if leading is None:
        return _decline("the shapes do not fit each other in a way that the kernel takes")

    if mask is not None:
        mask = mask.to(_autocast_dtype(mask))  # which may turn its lowest value into -inf
    batch, heads = leading[:-1], leading[-1]
    key_heads = max(_heads(key), _heads(value))
    operands = (
        _with_one_batch(query.to(dtype), batch, heads),
        _with_one_batch(key.to(dtype), batch, key_heads),
        _with_one_batch(value.to(dtype), batch, key_heads),
        mask if mask is None or len(batch) == 1 else _with_one_batch(mask, batch, _heads(mask)),
    )
    if _is_logging():
        shapes = list(query.shape), list(key.shape)
        _log.debug("attention %s x %s: %s", *shapes, ops.attention_kernel(*operands))
    out = ops.attention(*operands, scale=scale, causal="top-left" if is_causal else None)
    forcing.note_run()
    rank = max(query.dim(), key.dim(), value.dim())
    return out if rank == 4 else out.view((*leading, *out.shape[2:])[-rank:])


def _is_logging() -> bool:
    return not _is_compiling() and _log.isEnabledFor(logging.DEBUG)


def _decline(reason: str) -> Tensor | None:
    forcing.note_refusal(reason)
    if _is_logging():
        _log.debug("attention: PyTorch's, as %s", reason)
    return None


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and not tensor.is_nested and tensor.dim() >= 2


def _autocast_dtype(tensor: Tensor) -> torch.dtype:
    device = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and tensor.dtype in FLOAT_DTYPES:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def _why_not_these_tensors(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> str | None:
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if not all(_is_plain(tensor) and tensor.layout == torch.strided for tensor in tensors):
        return "an argument is not a plain tensor of 2 or more dimensions"
    device, dtype = query.device, _autocast_dtype(query)
    if any(tensor.device != device for tensor in tensors):
        return "the devices differ"
    if not (query.is_cpu or (query.is_cuda and profitable.gpu_path(device.index) != "unsupported")):
        return "there is no 8-bit kernel for the device"
    if dtype not in FLOAT_DTYPES or not dtype == _autocast_dtype(key) == _autocast_dtype(value):
        return "the dtypes are not all float16, bfloat16 or float32"
    if mask is not None and _autocast_dtype(mask) not in (torch.bool, torch.float32, dtype):
        return "the mask has another dtype"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "a gradient is needed"
    if any(tensor.numel() == 0 for tensor in tensors):
        return "an argument is empty"
    if query.shape[-1] > MAX_HEAD_SIZE or value.shape[-1] > MAX_HEAD_SIZE:
        return f"the head size is over {MAX_HEAD_SIZE}"
    return None


def _why_not_these_options(
    mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None, grouped: bool
) -> str | None:
    if dropout != 0:
        return "there is dropout"
    if not (isinstance(is_causal, bool) and isinstance(grouped, bool)):
        return "a flag is not a bool"
    if is_causal and mask is not None:
        return "a mask with is_causal is an error in some of its kernels"
    if scale is not None and not (isinstance(scale, int | float) and abs(scale) < 1e38):
        return "the scale is not a finite number"
    if (
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
    ):
        return "a function transform or torch.jit.trace is running"
    return None


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _leading_shape(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> list[int] | None:
    """The output's sizes up to its heads, of which there are at least two."""
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        return None
    of_keys, of_values = list(key.shape[:-2]), list(value.shape[:-2])
    if grouped:
        if min(query.dim(), key.dim(), value.dim()) < 3:
            return None
        if _heads(key) != _heads(value) or _heads(query) % _heads(key) != 0:
            return None
        of_keys[-1] = of_values[-1] = 1
    of_scores = _broadcast(query.shape[:-2], of_keys)
    if of_scores is None:
        return None
    if mask is not None:
        scores = [*of_scores, query.shape[-2], key.shape[-2]]
        if _broadcast(scores, mask.shape) != scores:
            return None
    return _broadcast(of_scores, [1] * (2 - len(of_values)) + of_values)


def _broadcast(first: Sequence[int], second: Sequence[int]) -> list[int] | None:
    """PyTorch's own takes some 10 us, and raises."""
    first = [1] * (len(second) - len(first)) + list(first)
    second = [1] * (len(first) - len(second)) + list(second)
    pairs = list(zip(first, second, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        return None
    return [b if a == 1 else a for a, b in pairs]


def _with_one_batch(tensor: Tensor, batch: list[int], heads: int) -> Tensor:
    """As [batch, heads, rows, columns]. Only several batch dimensions may need a copy."""
    shape = (*batch, heads, *tensor.shape[-2:])
    if tensor.shape != shape:
        tensor = tensor.expand(shape)
    return tensor if len(batch) == 1 else tensor.flatten(0, -4)
