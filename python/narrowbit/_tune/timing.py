"""Times each layer in each scheme, and attention in 8 bits, on the inputs of a real run."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from narrowbit._bench.timing import copies_to_rotate, time_calls, time_eagerly
from narrowbit._calibration import Progress
from narrowbit._calibration.running import evaluating
from narrowbit._nn.float_layers import is_float_linear
from narrowbit._selection.patterns import FLOAT
from narrowbit._tune.taps import AttentionCall, tapped_attention
from narrowbit._tune.variants import Variants

_Timer = Callable[[], dict[str, float]]  # microseconds by scheme


def module_seconds(
    variants: Variants, attention: Collection[str], run: Callable[[], object], progress: Progress
) -> dict[tuple[str, str], float]:
    """What each module takes in `run`, by its name and a scheme's. Alike calls are timed once."""
    model = variants.model
    timers: dict[Hashable, _Timer] = {}
    callers: dict[Hashable, list[str]] = defaultdict(list)

    def note(name: str, kind: Hashable, timer: _Timer) -> None:
        timers.setdefault(kind, timer)
        callers[kind].append(name)

    def on_layer(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = tree_leaves((args, kwargs))
        kind = _shapes(*inputs, *layer.parameters()), tuple(variants.wanted[name])
        note(name, kind, functools.partial(_time_layer, variants, name, inputs))

    def on_attention(name: str, call: AttentionCall, output: Tensor) -> Tensor:
        options = (_shapes(one) if isinstance(one, Tensor) else one for one in call.options)
        note(name, (_shapes(*call.operands), *options), functools.partial(_time_attention, call))
        return output

    with evaluating(model), ExitStack() as taps:
        for name in variants.wanted:
            hook, layer = functools.partial(on_layer, name), model.get_submodule(name)
            taps.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        for name in attention:
            tap = functools.partial(on_attention, name)
            taps.enter_context(tapped_attention(model.get_submodule(name), tap))
        run()
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    with torch.no_grad():
        for done, (kind, timer) in enumerate(timers.items()):
            progress("Timing kernels", done, len(timers))
            for scheme, microseconds in timer().items():
                for name in callers[kind]:
                    seconds[name, scheme] += microseconds / 1e6
    return dict(seconds)


def _shapes(*tensors: Tensor) -> Hashable:
    return tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


def _time_layer(variants: Variants, name: str, inputs: list[Tensor]) -> dict[str, float]:
    layer = variants.model.get_submodule(name)
    # Float experts wait for the GPU, which no graph can capture.
    timer = time_calls if is_float_linear(layer) else time_eagerly

    def timed(module: nn.Module) -> float:
        count = copies_to_rotate(sum(tensor.nbytes for tensor in module.parameters()))
        copies = [module, *(copy.deepcopy(module) for _ in range(count - 1))]
        return timer(lambda index: copies[index](*inputs), count, inputs[0].device)

    quantized = {own.name: timed(variants.built(name, own)) for own in variants.wanted[name]}
    return quantized | {FLOAT: timed(layer)}


def _time_attention(call: AttentionCall) -> dict[str, float]:
    device = call.operands[0].device
    times = {FLOAT: time_calls(lambda _: call.in_float(), 1, device)}
    if call.in_int8() is None:
        return times | {"int8": times[FLOAT]}
    return times | {"int8": time_calls(lambda _: call.in_int8(), 1, device)}
