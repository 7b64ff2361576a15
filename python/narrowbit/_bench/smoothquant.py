"""The SmoothQuant quantizers against the same arithmetic in PyTorch."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from narrowbit._bench.table import Cell, Table
from narrowbit._bench.timing import copies_to_rotate, copy_bandwidth, time_calls, time_host
from narrowbit.compat import aiter
from narrowbit.ops._arguments import dtype_name

_EXPERTS, _TOPK = 128, 5
_TITLES = {
    "plain": "SmoothQuant to int8",
    "top-k": f"SmoothQuant to int8, top {_TOPK} of {_EXPERTS} experts, token-major",
    "moe": f"SmoothQuant to int8, top {_TOPK} of {_EXPERTS} experts, slot-major (MoE)",
}
# Rows that are checked against a reference on the CPU, where PyTorch's division is exact.
_CHECKED_TOKENS = 256

Baseline = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def tables(
    device: torch.device, dtypes: Sequence[torch.dtype], rows: Sequence[int], columns: Sequence[int]
) -> Iterator[Table]:
    ceiling = copy_bandwidth(device)
    for form, title in _TITLES.items():
        cases = itertools.product(dtypes, columns, rows)
        results = [_measure(_Case(form, m, n, dtype, device), ceiling) for dtype, n, m in cases]
        yield Table(f"{title} (a copy runs at {ceiling:.0f} GB/s)", results)
    if device.type == "cuda":
        yield _host_cost(device)


def _quantize(smoothed: Tensor) -> tuple[Tensor, Tensor]:
    scales = smoothed.abs().amax(-1, keepdim=True) / 127
    scales = torch.where(scales == 0, 1.0, scales)
    return (smoothed / scales).round().to(torch.int8), scales


_BASELINES: dict[str, Baseline] = {
    "plain": lambda x, table, ids: _quantize(x.float() * table[0]),
    "top-k": lambda x, table, ids: _quantize(x.float()[:, None] * table[ids]),
    "moe": lambda x, table, ids: _quantize(x.float() * table[ids.T.contiguous()]),
}


class _Case:
    def __init__(self, form: str, m: int, n: int, dtype: torch.dtype, device: torch.device) -> None:
        self.form, self.m, self.n, self.device = form, m, n, device
        shape = {"plain": (m,), "top-k": (m, _TOPK), "moe": (_TOPK, m)}[form]
        self.table = torch.randn(1 if form == "plain" else _EXPERTS, n, device=device)
        self.ids = torch.rand(m, _EXPERTS, device=device).topk(_TOPK).indices.int()
        self.copies = copies_to_rotate(m * n * dtype.itemsize)
        self.inputs = torch.randn(self.copies, m, n, dtype=dtype, device=device).unbind()
        self.codes = torch.zeros(self.copies, *shape, n, dtype=torch.int8, device=device).unbind()
        self.scales = torch.zeros(self.copies, *shape, 1, device=device).unbind()
        self.expanded = [x[:, None].expand(-1, _TOPK, -1) for x in self.inputs]

    def bytes_moved(self) -> int:
        vectors = 1 if self.form == "plain" else len(self.ids.unique())
        tensors = (self.inputs[0], self.codes[0], self.scales[0], self.table[:vectors])
        return sum(tensor.nbytes for tensor in tensors)

    def ours(self, i: int) -> None:
        if self.form == "plain":
            aiter.smoothquant_fwd(self.codes[i], self.inputs[i], self.table, self.scales[i])
        elif self.form == "moe":
            aiter.moe_smoothquant_fwd(
                self.codes[i], self.inputs[i], self.table, self.ids, self.scales[i]
            )
        else:
            aiter.smooth_per_token_scaled_quant(
                self.codes[i], self.expanded[i], self.scales[i], self.table, self.ids
            )

    def time_baseline(self, baseline: Baseline) -> float:
        return time_calls(
            lambda i: baseline(self.inputs[i], self.table, self.ids), self.copies, self.device
        )

    def wrong_values(self) -> int:
        last = slice(-_CHECKED_TOKENS, None)
        expected = _BASELINES[self.form](
            self.inputs[0][last].cpu(), self.table.cpu(), self.ids[last].cpu()
        )
        index = (slice(None), last) if self.form == "moe" else (last,)
        actual = self.codes[0][index].cpu(), self.scales[0][index].cpu()
        return sum(int((a != b).sum()) for a, b in zip(actual, expected, strict=True))


def _measure(case: _Case, ceiling: float) -> dict[str, Cell]:
    ours = time_calls(case.ours, case.copies, case.device)
    bandwidth = case.bytes_moved() / ours / 1e3
    eager = case.time_baseline(_BASELINES[case.form])
    row: dict[str, Cell] = {
        "dtype": dtype_name(case.inputs[0].dtype),
        "m": case.m,
        "n": case.n,
        "us": ours,
        "GB/s": bandwidth,
        "% of copy": 100 * bandwidth / ceiling,
        "eager us": eager,
        "x eager": eager / ours,
    }
    if case.device.type == "cuda":
        torch.compiler.reset()  # or it would fall back to eager after a few shapes
        compiled = case.time_baseline(
            torch.compile(_BASELINES[case.form], fullgraph=True, dynamic=False)
        )
        row |= {"compiled us": compiled, "x compiled": compiled / ours}
    return row | {"wrong values": case.wrong_values()}


def _host_cost(device: torch.device) -> Table:
    plain, topk, moe = (_Case(form, 1, 512, torch.bfloat16, device) for form in _TITLES)
    x = plain.inputs[0]
    out = torch.empty_like(x)
    calls: dict[str, Callable[[], object]] = {
        "x * x": lambda: x * x,
        "torch.mul(x, x, out=out)": lambda: torch.mul(x, x, out=out),
        "smoothquant_fwd": lambda: plain.ours(0),
        "smooth_per_token_scaled_quant": lambda: topk.ours(0),
        "moe_smoothquant_fwd": lambda: moe.ours(0),
    }
    times = {name: time_host(call, device) for name, call in calls.items()}
    rows: list[dict[str, Cell]] = [
        {"call": f"`{name}`", "us": us, "of `x * x`": us / times["x * x"]}
        for name, us in times.items()
    ]
    return Table("Host cost of one call, outputs given", rows)
