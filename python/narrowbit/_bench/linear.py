"""`QuantizedLinear`, activation quantization included, against PyTorch's float layer."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._bench.table import Cell, Table
from narrowbit._bench.timing import copies_to_rotate, time_calls
from narrowbit._nn import QuantizedLinear
from narrowbit._nn.schemes import Scheme
from narrowbit.ops._arguments import dtype_name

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
    peers: Mapping[str, Callable[[nn.Linear], nn.Linear]] | None = None,
) -> Iterator[Table]:
    """`peers` names further baselines, each with the function that converts a float layer."""
    names = ", ".join(f"{n} x {k}" for n, k in shapes)
    for dtype in dtypes:
        layers = [nn.Linear(k, n, bias=False, dtype=dtype, device=device) for n, k in shapes]
        for layer in layers:
            nn.init.normal_(layer.weight.requires_grad_(False), std=0.02)
        baseline = dtype_name(dtype)
        baselines = {baseline: layers}
        baselines |= {name: list(map(convert, layers)) for name, convert in (peers or {}).items()}
        results = [row for m in rows for row in _measure(layers, m, schemes, baselines)]
        yield Table(f"Linear layers {names}, against {baseline}", results)


def _measure(
    layers: Sequence[nn.Linear],
    m: int,
    schemes: Sequence[Scheme],
    baselines: Mapping[str, Sequence[nn.Linear]],
) -> Iterator[dict[str, Cell]]:
    inputs = [layer.weight.new_empty(m, layer.in_features).normal_() for layer in layers]
    weights = sum(layer.weight.numel() for layer in layers)
    times = {name: sum(map(_time, others, inputs)) for name, others in baselines.items()}
    for scheme in schemes:
        quantized = [_quantized(layer, x, scheme) for layer, x in zip(layers, inputs, strict=True)]
        ours = sum(map(_time, quantized, inputs))
        moved = sum(map(stored_bytes, quantized)) + sum(
            m * (layer.in_features + layer.out_features) * layer.weight.itemsize for layer in layers
        )
        row: dict[str, Cell] = {
            "scheme": scheme.name,
            "m": m,
            "us": ours,
            "GB/s": moved / ours / 1e3,
            "TOPS": 2 * m * weights / ours / 1e6,
        }
        for name, time in times.items():
            row |= {f"{name} us": time, f"x {name}": time / ours}
        yield row | {"relative error": max(map(_error, quantized, layers, inputs))}


def stored_bytes(layer: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in itertools.chain(layer.parameters(), layer.buffers()))


def relative_error(candidate: Tensor, reference: Tensor) -> float:
    error, energy = ops.squared_error(candidate, reference).tolist()
    return math.sqrt(error / energy)


def _quantized(layer: nn.Linear, x: Tensor, scheme: Scheme) -> QuantizedLinear:
    is_static = scheme.activations == "static"
    scale = ops.quantize_weight(x, scheme.dtype, "tensor")[1] if is_static else None
    return QuantizedLinear.from_float(layer, scheme, input_scale=scale)


def _time(layer: nn.Linear, x: Tensor) -> float:
    copies = copies_to_rotate(layer.weight.nbytes + x.nbytes)
    calls = [(copy.deepcopy(layer), x.clone()) for _ in range(copies)]
    for duplicate, _ in calls:
        duplicate(x[:1])  # a peer may repack its weight on its first call
    return time_calls(lambda i: calls[i][0](calls[i][1]), copies, x.device)


def _error(quantized: QuantizedLinear, layer: nn.Linear, x: Tensor) -> float:
    exact = x[-_CHECKED_TOKENS:].float() @ layer.weight.float().T
    return relative_error(quantized(x)[-_CHECKED_TOKENS:], exact)
