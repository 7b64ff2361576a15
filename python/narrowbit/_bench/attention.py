"""Attention, its quantization included, against PyTorch's kernels; and its quantizers."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cosine_similarity, scaled_dot_product_attention

from narrowbit import ops
from narrowbit._attention import profitable
from narrowbit._bench.table import Cell, Table
from narrowbit._bench.timing import copies_to_rotate, copy_bandwidth, time_calls
from narrowbit.compat import sageattention
from narrowbit.ops._arguments import dtype_name


class Case(NamedTuple):
    shape: tuple[int, ...]  # batch, heads, tokens, channels
    is_causal: bool = False

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) + (":causal" if self.is_causal else "")


_FLUX, _LONG = (1, 24, 4608, 128), (2, 32, 16384, 128)
_CASES = {
    "cuda": (
        Case((4, 32, 1024, 128)),
        Case(_FLUX),
        Case(_LONG),
        Case(_LONG, is_causal=True),
        Case((1, 12, 32760, 128)),
        Case((2, 30, 17776, 64)),
    ),
    "cpu": (Case((1, 8, 1024, 128)), Case((1, 8, 2048, 64)), Case((1, 8, 2048, 64), True)),
}
_QUANTIZER_SHAPES = {"cuda": (_FLUX, _LONG), "cpu": ((1, 8, 4096, 128),)}
# None is whichever kernel PyTorch picks.
_BASELINES: dict[str, dict[str, SDPBackend | None]] = {
    "cuda": {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION},
    "cpu": {"PyTorch": None},
}
_CHECKED_QUERIES = 128

Operands = tuple[Tensor, Tensor, Tensor]


def tables(
    device: torch.device, dtypes: Sequence[torch.dtype], cases: Sequence[Case]
) -> Iterator[Table]:
    """Without `cases`, it takes the device's usual ones."""
    for dtype in dtypes:
        rows = [_measure(case, dtype, device) for case in cases or _CASES[device.type]]
        yield Table(f"Attention on {dtype_name(dtype)}, quantization included", rows)
    ceiling = copy_bandwidth(device)
    shapes = dict.fromkeys(case.shape for case in cases) or _QUANTIZER_SHAPES[device.type]
    halves = dict.fromkeys(torch.bfloat16 if dtype.itemsize > 2 else dtype for dtype in dtypes)
    yield Table(
        f"The quantizers of attention's operands (a copy runs at {ceiling:.0f} GB/s)",
        [
            row
            for dtype, shape in itertools.product(halves, shapes)
            for row in _measure_quantizers(shape, dtype, device, ceiling)
        ],
    )


def _operands(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Operands]:
    copies = copies_to_rotate(math.prod(shape) * dtype.itemsize)
    draw = functools.partial(torch.randn, shape, dtype=dtype, device=device)
    return [(draw(), draw(), draw()) for _ in range(copies)]


def _measure(case: Case, dtype: torch.dtype, device: torch.device) -> dict[str, Cell]:
    inputs = _operands(case.shape, dtype, device)

    def attend(i: int) -> Tensor:
        return ops.attention(*inputs[i], causal="top-left" if case.is_causal else None)

    ours = time_calls(attend, len(inputs), device)
    operations = (2 if case.is_causal else 4) * math.prod(case.shape) * case.shape[2]
    row: dict[str, Cell] = {"shape": str(case), "us": ours, "TOPS": operations / ours / 1e6}
    for name, backend in _BASELINES[device.type].items():
        theirs = _time_pytorch(inputs, case.is_causal, backend)
        row[f"{name} us"] = "-" if theirs is None else theirs
        row[f"x {name}"] = "-" if theirs is None else theirs / ours
    is_chosen = profitable.is_faster(*inputs[0], None, dtype, case.is_causal)
    errors = _errors(attend(0), inputs[0], case.is_causal)
    return row | errors | {"drop-in runs": "int8" if is_chosen else "PyTorch's"}


def _time_pytorch(
    inputs: Sequence[Operands], is_causal: bool, backend: SDPBackend | None
) -> float | None:
    """None if that kernel does not take these inputs."""

    def attend(i: int) -> Tensor:
        return scaled_dot_product_attention(*inputs[i], is_causal=is_causal)

    with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
        try:
            with warnings.catch_warnings(action="ignore"):
                attend(0)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            if backend is None:
                raise
            return None
        return time_calls(attend, len(inputs), inputs[0][0].device)


def _errors(out: Tensor, operands: Operands, is_causal: bool) -> dict[str, Cell]:
    """Against fp32 attention, for queries spread over every head of the last batch."""
    query, key, value = (tensor[-1].float() for tensor in operands)
    _, tokens, channels = query.shape
    positions = torch.arange(tokens, device=out.device)
    rows = positions.flip(0)[:: -(-tokens // _CHECKED_QUERIES)]
    scores = query[:, rows] @ key.mT * channels**-0.5
    if is_causal:
        scores.masked_fill_(positions > rows[:, None], -math.inf)
    expected = (scores.softmax(-1) @ value).flatten().double()
    actual = out[-1][:, rows].flatten().double()
    return {
        "1 - cosine": 1 - cosine_similarity(actual, expected, dim=0).item(),
        "relative L1": ((actual - expected).abs().sum() / expected.abs().sum()).item(),
    }


def _measure_quantizers(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, ceiling: float
) -> Iterator[dict[str, Cell]]:
    inputs = _operands(shape, dtype, device)
    mean = inputs[0][1].mean(2)
    quantizers: dict[Callable[..., Any], list[tuple[Tensor, ...]]] = {
        sageattention.per_block_int8: [(q, k, mean) for q, k, _ in inputs],
        sageattention.per_warp_int8: [(q, k, mean) for q, k, _ in inputs],
        sageattention.sub_mean: [(v,) for _, _, v in inputs],
        sageattention.per_channel_fp8: [(v,) for _, _, v in inputs],
    }
    for quantize, arguments in quantizers.items():
        moved = sum(tensor.nbytes for tensor in (*arguments[0], *quantize(*arguments[0])))
        time = _time_quantizer(quantize, arguments)
        yield {
            "quantizer": quantize.__name__,
            "dtype": dtype_name(dtype),
            "shape": str(Case(shape)),
            "us": time,
            "GB/s": moved / time / 1e3,
            "% of copy": 100 * moved / time / 1e3 / ceiling,
        }


def _time_quantizer(quantize: Callable[..., Any], arguments: list[tuple[Tensor, ...]]) -> float:
    return time_calls(lambda i: quantize(*arguments[i]), len(arguments), arguments[0][0].device)
