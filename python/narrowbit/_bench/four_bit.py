"""The 4-bit quantizers, decoders and layers, beside bitsandbytes' where that is installed."""

import importlib
import importlib.util
import itertools
import logging
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._bench import linear
from narrowbit._bench.table import Cell, Table
from narrowbit._bench.timing import copies_to_rotate, copy_bandwidth, time_calls, time_eagerly
from narrowbit._nn import QuantizedLinear
from narrowbit._nn.schemes import Scheme
from narrowbit.ops._arguments import dtype_name

LLAMA_8B_MLP_WEIGHT = (14336, 4096)
_PEER = "bitsandbytes nf4"
_log = logging.getLogger("narrowbit")


def tables(
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    rows: Sequence[int],
    weight_shapes: Sequence[linear.Shape],
    layer_shapes: Sequence[linear.Shape],
    schemes: Sequence[Scheme],
) -> Iterator[Table]:
    peer = (
        importlib.import_module("bitsandbytes")
        if importlib.util.find_spec("bitsandbytes")
        else None
    )
    ceiling = copy_bandwidth(device)
    for dtype, (n, k) in itertools.product(dtypes, weight_shapes):
        name = dtype_name(dtype)
        copies = copies_to_rotate(n * k * dtype.itemsize)
        yield Table(
            f"Quantizing and dequantizing {n} x {k} {name} (a copy runs at {ceiling:.0f} GB/s)",
            list(_conversions((copies, n, k), dtype, device, schemes, peer, ceiling)),
        )
    peers = {_PEER: lambda layer: _peer_layer(peer, layer)} if peer else None
    # With AVX-512 its layer repacks the weight, and raises on any other shape.
    if peer and device.type == "cpu" and any(n % 32 or k % 64 for n, k in layer_shapes):
        _log.warning("bitsandbytes' layer sits out: on a CPU it needs NxK in multiples of 32x64")
        peers = None
    yield from linear.tables(device, dtypes, rows, layer_shapes, schemes, peers)
    yield _sizes(dtypes, layer_shapes, schemes)


def _conversions(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    schemes: Sequence[Scheme],
    peer: ModuleType | None,
    ceiling: float,
) -> Iterator[dict[str, Cell]]:
    weights = torch.randn(shape, dtype=dtype, device=device).unbind()
    outputs = torch.zeros(shape, dtype=dtype, device=device).unbind()
    peer_times = {} if peer is None else _time_peer(peer, weights, outputs)
    for scheme in schemes:
        layer = _empty_layer(shape[1:], scheme, dtype)
        times = _time_ours(layer.scheme, weights, outputs)
        moved = weights[0].nbytes + linear.stored_bytes(layer)
        error = linear.relative_error(outputs[0], weights[0])
        for operation, ours in times.items():
            row: dict[str, Cell] = {
                "scheme": scheme.name,
                "operation": operation,
                "us": ours,
                "GB/s": moved / ours / 1e3,
                "% of copy": 100 * moved / ours / 1e3 / ceiling,
            }
            if peer_times:
                theirs = peer_times[operation]
                row |= {f"{_PEER} us": theirs, f"x {_PEER}": theirs / ours}
            yield row | {"round-trip error": error}


def _time_ours(
    scheme: Scheme, weights: Sequence[Tensor], outputs: Sequence[Tensor]
) -> dict[str, float]:
    def quantize(i: int) -> ops.FourBitTensor:
        assert scheme.packing is not None
        return ops.quantize_4bit(
            weights[i], scheme.packing, block_size=scheme.group_size, nested=scheme.nested
        )

    copies, device = len(weights), weights[0].device
    packed = [quantize(i) for i in range(copies)]
    return {
        "quantize": time_calls(quantize, copies, device),
        "dequantize": time_calls(
            lambda i: ops.dequantize_4bit(packed[i], out=outputs[i]), copies, device
        ),
    }


def _time_peer(
    peer: ModuleType, weights: Sequence[Tensor], outputs: Sequence[Tensor]
) -> dict[str, float]:
    def quantize(i: int) -> tuple[Tensor, object]:
        packed: tuple[Tensor, object] = peer.functional.quantize_nf4(
            weights[i], compress_statistics=True
        )
        return packed

    copies, device = len(weights), weights[0].device
    packed = [quantize(i) for i in range(copies)]
    return {
        # Its quantizer launches on the default stream, which a CUDA graph would not capture.
        "quantize": time_eagerly(quantize, copies, device),
        # Its CPU back end takes no `out`.
        "dequantize": time_calls(
            lambda i: peer.functional.dequantize_4bit(*packed[i]), copies, device
        ),
    }


def _peer_layer(peer: ModuleType, layer: nn.Linear) -> nn.Linear:
    weight = layer.weight
    converted: nn.Linear = peer.nn.Linear4bit(
        layer.in_features, layer.out_features, False, weight.dtype, quant_type="nf4", device="meta"
    )
    converted.weight = peer.nn.Params4bit(weight.data, quant_type="nf4", module=converted).to(
        weight.device
    )
    return converted.eval()


def _sizes(
    dtypes: Sequence[torch.dtype], shapes: Sequence[linear.Shape], schemes: Sequence[Scheme]
) -> Table:
    table = Table("The size of those layers, with every scale and table")
    for dtype, scheme in itertools.product(dtypes, schemes):
        stored = sum(linear.stored_bytes(_empty_layer(shape, scheme, dtype)) for shape in shapes)
        table.rows.append(
            {
                "scheme": scheme.name,
                "dtype": dtype_name(dtype),
                "bytes": stored,
                "bits a weight": 8 * stored / sum(n * k for n, k in shapes),
            }
        )
    return table


def _empty_layer(shape: linear.Shape, scheme: Scheme, dtype: torch.dtype) -> QuantizedLinear:
    return QuantizedLinear(shape[1], shape[0], False, scheme=scheme, device="meta", dtype=dtype)
