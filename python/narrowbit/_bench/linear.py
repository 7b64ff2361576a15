"""`QuantizedLinear`, activation quantization included, against PyTorch's float layer."""

import copy
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._bench.table import Cell, Table
from narrowbit._bench.timing import copies_to_rotate, time_calls
from narrowbit._nn import QuantizedLinear
from narrowbit._nn.schemes import Scheme

Shape = tuple[int, int]  # outputs, inputs
# Fused QKV, the attention output, fused gate and up, and down.
LLAMA_8B_LAYER = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_CHECKED_TOKENS = 64


def tables(
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    rows: Sequence[int],
    shapes: Sequence[Shape],
    schemes: Sequence[Scheme],
) -> Iterator[Table]:
    names = ", ".join(f"{n} x {k}" for n, k in shapes)
    for dtype in dtypes:
        layers = [nn.Linear(k, n, bias=False, dtype=dtype, device=device) for n, k in shapes]
        for layer in layers:
            nn.init.normal_(layer.weight.requires_grad_(False), std=0.02)
        baseline = str(dtype).removeprefix("torch.")
        results = [row for m in rows for row in _measure(layers, m, schemes, baseline)]
        yield Table(f"Linear layers {names}, against {baseline}", results)


def _measure(
    layers: Sequence[nn.Linear], m: int, schemes: Sequence[Scheme], baseline: str
) -> Iterator[dict[str, Cell]]:
    inputs = [layer.weight.new_empty(m, layer.in_features).normal_() for layer in layers]
    weights = sum(layer.weight.numel() for layer in layers)
    float_time = sum(map(_time, layers, inputs))
    for scheme in schemes:
        quantized = [_quantized(layer, x, scheme) for layer, x in zip(layers, inputs, strict=True)]
        ours = sum(map(_time, quantized, inputs))
        moved = weights + sum(
            m * (layer.in_features + layer.out_features) * layer.weight.itemsize for layer in layers
        )
        yield {
            "scheme": scheme.name,
            "m": m,
            "us": ours,
            "GB/s": moved / ours / 1e3,
            "TOPS": 2 * m * weights / ours / 1e6,
            f"{baseline} us": float_time,
            f"x {baseline}": float_time / ours,
            "relative error": max(map(_error, quantized, layers, inputs)),
        }


def _quantized(layer: nn.Linear, x: Tensor, scheme: Scheme) -> QuantizedLinear:
    is_static = scheme.activations == "static"
    scale = ops.quantize_weight(x, scheme.dtype, "tensor")[1] if is_static else None
    return QuantizedLinear.from_float(layer, scheme, input_scale=scale)


def _time(layer: nn.Linear | QuantizedLinear, x: Tensor) -> float:
    copies = copies_to_rotate(layer.weight.nbytes + x.nbytes)
    calls = [(copy.deepcopy(layer), x.clone()) for _ in range(copies)]
    return time_calls(lambda i: calls[i][0](calls[i][1]), copies, x.device)


def _error(quantized: QuantizedLinear, layer: nn.Linear, x: Tensor) -> float:
    exact = x[-_CHECKED_TOKENS:].float() @ layer.weight.float().T
    error, energy = ops.squared_error(quantized(x)[-_CHECKED_TOKENS:], exact).tolist()
    return math.sqrt(error / energy)
