"""Finds where smoothing factors can be folded: a module whose output feeds only linear layers."""

import functools
import itertools
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from narrowbit._calibration.activations import layer_input
from narrowbit._calibration.channel_flow import ChannelFlow, Shadow, Source
from narrowbit._calibration.inputs import Batch
from narrowbit._calibration.norms import Norm, could_be_norm, identify_norm
from narrowbit._nn.sharing import tied_modules


@dataclass(frozen=True, eq=False)
class Fold:
    source: str  # a norm, or a linear layer that is being quantized
    norm: Norm | None
    free: Tensor  # bool: the source's channels that may be scaled
    consumers: dict[str, Tensor]  # layer -> the source's channel behind each of its input columns

    def gathered(self, values: dict[str, Tensor], how: Literal["amax", "sum"]) -> Tensor:
        """For each channel of the source, on the CPU, from values of each consumer's columns."""
        total = torch.zeros(len(self.free), dtype=torch.float32, device="cpu")
        for name, columns in self.consumers.items():
            total.scatter_reduce_(0, columns, values[name].cpu(), how)
        return total

    def exact(self, factors: Tensor) -> Tensor:
        """What the source's output is really divided by, when `factors` are asked for."""
        return factors if self.norm is None else self.norm.divided(factors)[1].cpu()


def find_folds(model: nn.Module, layers: dict[str, nn.Module], probe: Batch) -> list[Fold]:
    tied = tied_modules(model)
    norms = {
        name: module
        for name, module in model.named_modules()
        if could_be_norm(module) and module not in tied
    }
    trace = _Trace(layers)
    trace.run(model, {**norms, **layers}, probe)
    for name, layer in layers.items():
        if id(layer.weight) in trace.flow.used_in_the_open:
            raise ValueError(
                f"quantize: the weight of `{name}` is used outside that layer, where 8-bit codes "
                "would give wrong results; name it in `skip`"
            )
    folds = (trace.fold(name) for name in trace.sources)
    return [fold for fold in folds if fold and _is_fully_observed(model, fold, trace.flow)]


def _is_fully_observed(model: nn.Module, fold: Fold, flow: ChannelFlow) -> bool:
    """A nearby module that the probe missed, such as an idle expert, may read the source too."""
    source = model.get_submodule(fold.source)
    if any(id(parameter) in flow.used_in_the_open for parameter in source.parameters()):
        return False
    levels = zip(*(name.split(".") for name in (fold.source, *fold.consumers)), strict=False)
    common = itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)
    block = model.get_submodule(".".join(parts[0] for parts in common))
    return all(id(parameter) in flow.used for parameter in block.parameters())


class _Trace:
    """Connects `ChannelFlow` to the modules in which channels start and end."""

    def __init__(self, layers: dict[str, nn.Module]) -> None:
        self.flow = ChannelFlow()
        self.sources: dict[str, Source] = {}
        self._layers = layers
        self._norms: dict[str, Norm | None] = {}
        self._feeds: dict[str, Shadow | None] = {}  # layer -> one row of its input's shadow

    def run(self, model: nn.Module, modules: dict[str, nn.Module], probe: Batch) -> None:
        with ExitStack() as hooks:
            for name, module in modules.items():
                enter, leave = (
                    functools.partial(hook, name) for hook in (self._enter, self._leave)
                )
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, with_kwargs=True))
            # An inner transformers model can be called alone, so its output must not change either.
            for module in model.modules():
                if module is model or hasattr(type(module), "base_model_prefix"):
                    hooks.enter_context(
                        module.register_forward_hook(lambda _, args, output: self.flow.pin(output))
                    )
            with self.flow:
                probe.run(model)

    def fold(self, name: str) -> Fold | None:
        source = self.sources[name]
        free = ~source.pinned.cpu()
        consumers = {
            layer: feed.channels.cpu()
            for layer, feed in self._feeds.items()
            if feed and feed.source is source
        }
        if not any(free[columns].any() for columns in consumers.values()):
            return None
        return Fold(name, self._norms.get(name), free, consumers)

    def _enter(
        self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.flow.paused += 1
        if name not in self._layers:
            self.flow.pin((args, kwargs))
            return
        shadow = self.flow.shadow(layer_input(args, kwargs))
        columns = shadow.columns() if shadow else None
        feed = None if shadow is None or columns is None else Shadow(shadow.source, columns.clone())
        earlier = self._feeds.setdefault(name, feed)
        # One weight must suit every call of a shared layer.
        if not (feed and earlier and _same(feed, earlier)):
            for reader in filter(None, (shadow, earlier)):
                reader.pin()
            self._feeds[name] = None

    def _leave(
        self,
        name: str,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        output: Any,
    ) -> None:
        if name not in self._layers and name not in self._norms:
            self._norms[name] = identify_norm(module, args, kwargs, output)
        if name in self._layers or (self._norms[name] and isinstance(output, Tensor)):
            if name not in self.sources:
                self.sources[name] = Source(output.shape[-1], output.device)
            self.flow.start(output, self.sources[name])
        self.flow.paused -= 1


def _same(first: Shadow, second: Shadow) -> bool:
    return first.source is second.source and torch.equal(first.channels, second.channels)
