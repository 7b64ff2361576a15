"""SageAttention's quantizers and attention. docs/migrating.md lists the differences."""

from typing import Any

from torch import Tensor

from narrowbit import ops
from narrowbit.compat._errors import renamed
from narrowbit.ops._arguments import check_tensor, choice, dtype_name
from narrowbit.ops._head_quantization import Layout

__all__ = [
    "per_block_int8",
    "per_channel_fp8",
    "per_warp_int8",
    "sageattn",
    "sageattn_varlen",
    "sub_mean",
]

_LOG2_E = 1.44269504
_NAMES = {"query": "q", "key": "k", "value": "v", "scale": "sm_scale"}


def per_block_int8(
    q: Tensor,
    k: Tensor,
    km: Tensor | None = None,
    BLKQ: int = 128,  # noqa: N803
    BLKK: int = 64,  # noqa: N803
    sm_scale: float | None = None,
    tensor_layout: Layout = "HND",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns codes and scales of `q * sm_scale * log2(e)`, then those of `k - km`."""
    check_tensor("per_block_int8", "q", q, 4)
    factor = (max(q.shape[3], 1) ** -0.5 if sm_scale is None else sm_scale) * _LOG2_E
    try:
        queries = ops.quantize_token_groups(q, BLKQ, factor=factor, layout=tensor_layout)
    except (TypeError, ValueError) as error:
        raise _renamed(error, "per_block_int8", input="q", group_size="BLKQ") from None
    return *queries, *_quantize_keys("per_block_int8", q, k, km, BLKK, tensor_layout)


def per_warp_int8(
    q: Tensor,
    k: Tensor,
    km: Tensor | None = None,
    BLKQ: int = 128,  # noqa: N803
    WARPQ: int = 32,  # noqa: N803
    BLKK: int = 64,  # noqa: N803
    tensor_layout: Layout = "HND",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns codes of `q` with a scale for each `WARPQ` tokens, then those of `k - km`."""
    try:
        queries = ops.quantize_token_groups(q, WARPQ, pad_to=BLKQ, layout=tensor_layout)
    except (TypeError, ValueError) as error:
        names = {"input": "q", "group_size": "WARPQ", "pad_to": "BLKQ"}
        raise _renamed(error, "per_warp_int8", **names) from None
    return *queries, *_quantize_keys("per_warp_int8", q, k, km, BLKK, tensor_layout)


def sub_mean(v: Tensor, tensor_layout: Layout = "HND") -> tuple[Tensor, Tensor]:
    """Returns `v` less its mean over the tokens, always in fp16, and that mean."""
    try:
        return ops.subtract_mean(v, layout=tensor_layout)
    except (TypeError, ValueError) as error:
        raise _renamed(error, "sub_mean", input="v") from None


def per_channel_fp8(
    v: Tensor, tensor_layout: Layout = "HND", scale_max: float = 448.0, smooth_v: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns transposed, padded and shuffled fp8 codes, their scales, and the mean or None."""
    try:
        return ops.quantize_channels(v, max_code=scale_max, smooth=smooth_v, layout=tensor_layout)
    except (TypeError, ValueError) as error:
        raise _renamed(error, "per_channel_fp8", input="v", max_code="scale_max") from None


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: Layout = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the output in the layout of `q`, and with `return_lse` a [b, h, L] log-sum-exp.

    `is_causal` is anchored top-left. `attn_mask` broadcasts to [b, h, Lq, Lk] in both layouts.
    """
    _refuse_options("sageattn", kwargs)
    _check_flags("sageattn", is_causal=is_causal, smooth_k=smooth_k, return_lse=return_lse)
    is_nhd = choice("sageattn", "tensor_layout", tensor_layout, ("HND", "NHD")) == 1
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor("sageattn", name, tensor, 4)
    if is_nhd:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    try:
        result = ops.attention(
            q,
            k,
            v,
            attn_mask,
            scale=sm_scale,
            causal="top-left" if is_causal else None,
            smooth_keys=smooth_k is None or smooth_k,
            return_lse=return_lse,
        )
    except (TypeError, ValueError) as error:
        hint = " (shapes are in HND order)" if is_nhd and "shape" in str(error) else ""
        raise renamed(error, "sageattn", hint, mask="attn_mask", **_NAMES) from None
    out, lse = result if isinstance(result, tuple) else (result, None)
    out = out.transpose(1, 2) if is_nhd else out
    return out if lse is None else (out, lse)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """Attention within each sequence of [tokens, h, d] tensors. The maxima are not needed."""
    _refuse_options("sageattn_varlen", kwargs)
    _check_flags("sageattn_varlen", is_causal=is_causal, smooth_k=smooth_k)
    try:
        out = ops.packed_attention(
            q,
            k,
            v,
            cu_seqlens_q,
            cu_seqlens_k,
            scale=sm_scale,
            causal="top-left" if is_causal else None,
            smooth_keys=smooth_k is None or smooth_k,
        )
    except (TypeError, ValueError) as error:
        names = {"query_starts": "cu_seqlens_q", "key_starts": "cu_seqlens_k", **_NAMES}
        raise renamed(error, "sageattn_varlen", **names) from None
    assert isinstance(out, Tensor)
    return out


def _quantize_keys(
    operation: str, q: Tensor, k: Tensor, km: Tensor | None, group_size: int, layout: Layout
) -> tuple[Tensor, Tensor]:
    check_tensor(operation, "k", k, 4)
    for what, of_q, of_k in (
        ("dtype", dtype_name(q.dtype), dtype_name(k.dtype)),
        ("device", q.device, k.device),
        ("batch size", q.shape[0], k.shape[0]),
        ("head size", q.shape[3], k.shape[3]),
    ):
        if of_q != of_k:
            raise ValueError(f"{operation}: `k` has {what} {of_k}, but `q` has {of_q}")
    if isinstance(km, Tensor) and km.dim() == 4:
        km = km.squeeze(1 if layout == "NHD" else 2)
    try:
        return ops.quantize_token_groups(k, group_size, mean=km, layout=layout)
    except (TypeError, ValueError) as error:
        raise _renamed(error, operation, input="k", mean="km", group_size="BLKK") from None


def _renamed(error: Exception, operation: str, **names: str) -> Exception:
    return renamed(error, operation, layout="tensor_layout", factor="sm_scale", **names)


def _check_flags(operation: str, **flags: object) -> None:
    """A string would count as true, whatever it says."""
    for name, flag in flags.items():
        if isinstance(flag, str):
            raise ValueError(f"{operation}: `{name}` is {flag!r}, but needs to be a bool")


def _refuse_options(operation: str, options: dict[str, Any]) -> None:
    """Callers pass on all of PyTorch's arguments, so those that ask for nothing are let through."""
    for name, value in options.items():
        if value is None or name == "enable_gqa" or (name == "dropout_p" and value == 0):
            continue
        hint = "; the softmax scale is `sm_scale`" if name == "scale" else ""
        raise ValueError(f"{operation}: `{name}` was given, but would not be applied{hint}")
