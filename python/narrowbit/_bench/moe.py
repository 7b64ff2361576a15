"""The experts of one mixture-of-experts layer, beside each of transformers' ways to run them."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowbit._bench.linear import relative_error
from narrowbit._bench.table import Cell, Table
from narrowbit._bench.timing import copies_to_rotate, time_calls, time_eagerly
from narrowbit._nn.experts import QuantizedExperts
from narrowbit._nn.float_experts import USUAL_PROJECTIONS
from narrowbit._nn.schemes import Scheme
from narrowbit.ops._arguments import dtype_name


class Sizes(NamedTuple):
    hidden: int
    width: int  # of one expert
    experts: int
    routes: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.width


class _Result(NamedTuple):
    time: float  # in a CUDA graph, if `is_replayed`
    eager_time: float
    is_replayed: bool
    output: Tensor


QWEN3_30B_A3B = Sizes(2048, 768, 128, 8)
SMALL = Sizes(512, 256, 16, 4)
_FLOAT_PATHS = ("eager", "batched_mm", "grouped_mm")
_HOST_ROOM = 2**30  # bytes that a path may take for temporaries on a CPU
_log = logging.getLogger("narrowbit")

Routed = tuple[Tensor, Tensor, Tensor]  # tokens, their experts and the weights of those


def tables(
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    rows: Sequence[int],
    shapes: Sequence[Sizes],
    schemes: Sequence[Scheme],
) -> Iterator[Table]:
    for dtype in dtypes:
        for sizes in shapes:
            floats = _float_experts(sizes, dtype, device)
            ours = {
                s.name: QuantizedExperts.from_float(floats, s, USUAL_PROJECTIONS) for s in schemes
            }
            yield Table(
                f"Top {sizes.routes} of {sizes.experts} experts of width {sizes.width}, hidden "
                f"size {sizes.hidden}, against transformers in {dtype_name(dtype)}",
                [row for tokens in rows for row in _compare(floats, ours, sizes, tokens)],
            )


def _float_experts(sizes: Sizes, dtype: torch.dtype, device: torch.device) -> Any:
    from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

    config: Any = Qwen3MoeConfig()
    config.hidden_size, config.moe_intermediate_size = sizes.hidden, sizes.width
    config.num_experts = sizes.experts
    with torch.device("meta"):
        experts: Any = modeling_qwen3_moe.Qwen3MoeExperts(config)
    experts.to(dtype).to_empty(device=device).requires_grad_(False).eval()
    for weight in experts.parameters():
        weight.normal_(std=0.02)
    return experts


def _compare(
    floats: Any, ours: dict[str, QuantizedExperts], sizes: Sizes, tokens: int
) -> Iterator[dict[str, Cell]]:
    like, routes = floats.down_proj, tokens * sizes.routes
    copies = copies_to_rotate(min(routes, sizes.experts) * sizes.expert_weights)
    inputs = [_routed(tokens, sizes, like) for _ in range(copies)]
    results = {name: _measure(experts, inputs) for name, experts in ours.items()}
    baselines = dict(_float_results(floats, inputs, routes * sizes.expert_weights * like.itemsize))
    if not baselines:
        raise ValueError(f"none of transformers' paths runs {tokens} tokens on {like.device}")
    fastest = min(baselines.values(), key=lambda result: result.time)
    for name, result in (baselines | results).items():
        row: dict[str, Cell] = {"path": name, "tokens": tokens, "us": result.time}
        if like.is_cuda:
            row["in a graph"] = "yes" if result.is_replayed else "no"
            row["us without a graph"] = result.eager_time
        yield row | {
            "TOPS": 2 * routes * sizes.expert_weights / result.time / 1e6,
            "x fastest float": fastest.time / result.time,
            "relative error": relative_error(result.output, fastest.output),
        }


def _routed(tokens: int, sizes: Sizes, like: Tensor) -> Routed:
    scores, ids = torch.randn(tokens, sizes.experts, device=like.device).topk(sizes.routes)
    return like.new_empty(tokens, sizes.hidden).normal_(), ids, scores.softmax(-1).to(like.dtype)


def _float_results(
    floats: Any, inputs: Sequence[Routed], routed_bytes: int
) -> Iterator[tuple[str, _Result]]:
    tokens = inputs[0][0]
    for path in _FLOAT_PATHS:
        floats.config._experts_implementation = path
        if path == "batched_mm" and routed_bytes > _room(tokens.device):
            why = f"it would copy {routed_bytes / 1e9:.1f} GB of weights"
        else:
            try:
                yield f"transformers {path}", _measure(floats, inputs)
                continue
            except RuntimeError as error:
                why = str(error).strip().partition("\n")[0]
        _log.warning("transformers' %s sits out at %d tokens: %s", path, len(tokens), why)


def _room(device: torch.device) -> int:
    """Half of a GPU's free memory, since a graph has a pool of its own."""
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _HOST_ROOM


def _measure(experts: Callable[..., Tensor], inputs: Sequence[Routed]) -> _Result:
    def call(index: int) -> Tensor:
        return experts(*inputs[index])

    output = call(0)
    eager_time = time_eagerly(call, len(inputs), output.device)
    if not output.is_cuda or _waits_for_gpu(lambda: call(0)):
        return _Result(eager_time, eager_time, False, output)
    return _Result(time_calls(call, len(inputs), output.device), eager_time, True, output)


def _waits_for_gpu(call: Callable[[], object]) -> bool:
    """Asks beforehand, because a capture that fails leaves PyTorch's allocator in disorder."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(previous)
    return False
