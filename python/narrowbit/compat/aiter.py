"""AITER's per-token and SmoothQuant quantizers.

int8 codes round to nearest even; `rounding="truncate"` gives AITER's own codes.
docs/migrating.md lists the other differences.
"""

from typing import Literal

import torch
from torch import Tensor

from narrowbit.compat._errors import renamed
from narrowbit.ops import _core
from narrowbit.ops._arguments import (
    CODE_DTYPES,
    FLOAT_DTYPES,
    as_rows,
    check_tensor,
    choice,
    empty_row_values,
)

__all__ = [
    "moe_smoothquant_fwd",
    "pertoken_quant",
    "smooth_per_token_scaled_quant",
    "smoothquant_fwd",
]

Rounding = Literal["nearest", "truncate"]


def pertoken_quant(
    x: Tensor,
    scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,  # noqa: N803
    *,
    rounding: Rounding = "nearest",
) -> tuple[Tensor, Tensor]:
    """Returns codes [..., n] and scales [..., 1] of `x * x_scale`. A given `scale` is kept."""
    operation = "pertoken_quant"
    truncate = _truncates(operation, rounding)
    check_tensor(operation, "x", x)
    choice(operation, "quant_dtype", quant_dtype, CODE_DTYPES)
    choice(operation, "scale_dtype", scale_dtype, (*FLOAT_DTYPES, torch.float64))
    codes = x.new_empty(x.shape, dtype=quant_dtype)
    smoothing = None if x_scale is None else _broadcast("x_scale", x_scale, x)
    try:
        if scale is None:
            scale = empty_row_values(x)
            rows = (as_rows(x), as_rows(codes), scale)
            _core.quantize_rows(*rows, _rows(smoothing), None, None, None, 1, dtypeMax, truncate)
        else:
            _quantize_with(scale, x, smoothing, codes, truncate)
    except (TypeError, ValueError) as error:
        names = {"input": "x", "smoothing": "x_scale", "scales": "scale", "max_code": "dtypeMax"}
        raise renamed(error, operation, **names) from None
    return codes, scale.to(scale_dtype)


def smoothquant_fwd(
    out: Tensor, input: Tensor, x_scale: Tensor, y_scale: Tensor, *, rounding: Rounding = "nearest"
) -> None:
    """Writes the codes and row scales of `input * x_scale` to `out` and `y_scale`."""
    truncate = rounding != "nearest" and _truncates("smoothquant_fwd", rounding)
    if isinstance(input, Tensor) and input.dim() > 0:
        _check_one_vector(x_scale, input.shape[-1])
    try:
        _core.quantize_rows_into(input, out, y_scale, x_scale, None, None, None, 1, None, truncate)
    except (TypeError, ValueError) as error:
        names = {"codes": "out", "smoothing": "x_scale", "scales": "y_scale"}
        raise renamed(error, "smoothquant_fwd", **names) from None


def moe_smoothquant_fwd(
    out: Tensor,
    input: Tensor,
    x_scale: Tensor,
    topk_ids: Tensor,
    y_scale: Tensor,
    *,
    rounding: Rounding = "nearest",
) -> None:
    """Quantizes each token once for each of its experts, into memory laid out [topk, m, n].

    A row whose id is outside `x_scale` is left unwritten.
    """
    truncate = rounding != "nearest" and _truncates("moe_smoothquant_fwd", rounding)
    try:
        _core.quantize_topk_into(input, x_scale, topk_ids, out, y_scale, True, truncate)
    except (TypeError, ValueError) as error:
        names = {"codes": "out", "smoothing": "x_scale", "scales": "y_scale"}
        raise renamed(error, "moe_smoothquant_fwd", expert_ids="topk_ids", **names) from None


def smooth_per_token_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    smooth_scale: Tensor,
    smooth_scale_map: Tensor | None = None,
    shuffle_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    smooth_scale_map_hash: Tensor | None = None,
    enable_ps: bool = True,
    *,
    rounding: Rounding = "nearest",
) -> None:
    """Quantizes the rows of [m, n] or [m, k, n], each smoothed by the vector that the map picks.

    Each scale is stored at the memory position of its row of `out`. `shuffle_scale` and
    `enable_ps` have no effect on results, as in AITER.
    """
    operation = "smooth_per_token_scaled_quant"
    truncate = rounding != "nearest" and _truncates(operation, rounding)
    if smooth_scale_map is None:
        smooth_scale_map_hash = None
        if isinstance(smooth_scale, Tensor) and smooth_scale.dim() == 2:
            smooth_scale = smooth_scale[:1]
    try:
        experts = (smooth_scale, smooth_scale_map, smooth_scale_map_hash)
        _core.quantize_rows_into(
            input, out, scales, *experts, num_rows, num_rows_factor, None, truncate
        )
    except (TypeError, ValueError) as error:
        raise renamed(
            error,
            operation,
            _swap_hint(out, input),
            codes="out",
            smoothing="smooth_scale",
            expert_ids="smooth_scale_map",
            expert_map="smooth_scale_map_hash",
            row_limit="num_rows",
            row_limit_factor="num_rows_factor",
        ) from None


def _truncates(operation: str, rounding: Rounding) -> bool:
    return choice(operation, "rounding", rounding, ("nearest", "truncate")) == 1


def _check_one_vector(x_scale: Tensor, n: int) -> None:
    """The core would broadcast more, and so take a mixed-up `y_scale` without a word."""
    if not isinstance(x_scale, Tensor) or x_scale.shape not in ((n,), (1, n)):
        check_tensor("smoothquant_fwd", "x_scale", x_scale)
        raise ValueError(
            f"smoothquant_fwd: `x_scale` has shape {list(x_scale.shape)}, "
            f"but needs [{n}] or [1, {n}]"
        )


def _broadcast(name: str, factors: Tensor, x: Tensor) -> Tensor:
    if not isinstance(factors, Tensor):
        check_tensor("pertoken_quant", name, factors)
    sizes = zip(reversed(factors.shape), reversed(x.shape), strict=False)
    if factors.dim() > x.dim() or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"pertoken_quant: `{name}` has shape {list(factors.shape)}, "
            f"but needs to broadcast to {list(x.shape)}"
        )
    return factors.float().expand(x.shape)


def _rows(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_rows(tensor)


def _quantize_with(
    scale: Tensor, x: Tensor, smoothing: Tensor | None, codes: Tensor, truncate: bool
) -> None:
    scales = _broadcast("scale", scale, x)
    if scale.dim() > 0 and scale.shape[-1] != 1:
        # A scale for each column makes each element a row of its own.
        x, codes, scales = x[..., None], codes[..., None], scales[..., None]
        smoothing = None if smoothing is None else smoothing[..., None]
    if x.numel() > 0:
        _core.quantize_rows_with_scales(
            as_rows(x), as_rows(scales[..., :1]), as_rows(codes), _rows(smoothing), truncate
        )


def _swap_hint(out: object, input: object) -> str:
    if not isinstance(out, Tensor) or not isinstance(input, Tensor) or out.dim() != 3:
        return ""
    is_swapped = out.shape != input.shape and out.transpose(0, 1).shape == input.shape
    return "; for [k, m, n] memory pass the view `out.transpose(0, 1)`" if is_swapped else ""
