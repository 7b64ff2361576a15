"""Estimates the harm of every layer in every scheme, with one backward pass for each probe.

A probe gives a random number whose gradient g, at any layer's output, makes the mean of
`(g . error) ** 2` the harm that a small error there does. So the float model is differentiated
once, and on the way back each layer alone is run in each scheme.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from narrowbit._calibration.blocks import blocks_of
from narrowbit._calibration.running import evaluating, widening
from narrowbit._tune.taps import AttentionCall, tapped_attention, wrapped_forward
from narrowbit._tune.variants import Variants

_GAIN = 64  # keeps the gradients of an fp16 model from vanishing
_Weigh = Callable[..., None]  # takes the gradient, the output and the inputs


class Probe(NamedTuple):
    run: Callable[[], Tensor]
    # Into how many stretches a layer's tokens are cut. Each is a sample of its own, which lowers
    # the noise, but misses errors that add up from one stretch to another.
    stretches: int


def random_signs(like: Tensor, seed: int) -> Tensor:
    """Drawn on the CPU, so that every device gets the same."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return (2 * bits - 1).to(like.device, torch.float32)


@dataclass
class Harms:
    """What one probe found. A module that it missed has no entry."""

    # By a module's name and a scheme's.
    values: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    # The attention blocks in which the 8-bit kernel runs at this size, unforced.
    running: set[str] = field(default_factory=set)


def probe_harms(variants: Variants, attention: Sequence[str], probe: Probe) -> Harms:
    estimate = _Estimate(variants, probe.stretches)
    with evaluating(variants.model), estimate.tapped(attention), torch.enable_grad():
        value = probe.run()
        if value.requires_grad:
            # A GPU's own thread would run the blocks again without this one's context variables.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(value * _GAIN, estimate.anchor, allow_unused=True)
    return estimate.harms


class _Estimate:
    def __init__(self, variants: Variants, stretches: int) -> None:
        self.harms = Harms()
        # Asking for its gradient visits every tap, and no weight.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._variants, self._stretches = variants, stretches

    @contextmanager
    def tapped(self, attention: Sequence[str]) -> Iterator[None]:
        model = self._variants.model
        with ExitStack() as stack:
            for name in self._variants.wanted:
                hook = functools.partial(self._tap_layer, name)
                layer = model.get_submodule(name)
                stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            for name in attention:
                tap = functools.partial(self._tap_attention, name)
                stack.enter_context(tapped_attention(model.get_submodule(name), tap))
            for name in blocks_of(model, self._variants.wanted).keys() - self._variants.wanted:
                block = model.get_submodule(name)
                stack.enter_context(wrapped_forward(block, functools.partial(_recomputed, block)))
            yield

    def _tap_layer(
        self, name: str, _: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor
    ) -> Tensor:
        def weigh(gradient: Tensor, output: Tensor, *inputs: Tensor) -> None:
            for scheme in self._variants.wanted[name]:
                result = self._variants.stand_in(name, scheme)(*inputs)
                self._add(name, scheme.name, gradient, output, result)

        return self._tap(weigh, output, tree_leaves((args, kwargs)))

    def _tap_attention(self, name: str, call: AttentionCall, output: Tensor) -> Tensor:
        bare = call.on()

        def weigh(gradient: Tensor, output: Tensor, *operands: Tensor) -> None:
            if (result := bare.on(*operands).in_int8()) is not None:
                self.harms.running.add(name)
            else:
                result = bare.on(*operands).in_int8(force=True)
            if result is not None:
                self._add(name, "int8", gradient, output, result)

        return self._tap(weigh, output, call.operands)

    def _tap(self, weigh: _Weigh, output: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        # Copies, as the model may go on to write to its tensors.
        copies = (input.detach().clone() for input in inputs)
        tapped: Tensor = _Tap.apply(self.anchor, weigh, output, *copies)
        return tapped

    def _add(
        self, name: str, scheme: str, gradient: Tensor, output: Tensor, result: Tensor
    ) -> None:
        effects = torch.linalg.vecdot(gradient.float(), result.float() - output.float()).flatten()
        padded = nn.functional.pad(effects, (0, -len(effects) % self._stretches))
        sums = padded.double().view(self._stretches, len(padded) // self._stretches).sum(1)
        self.harms.values[name, scheme] += float(sums.square().sum()) / _GAIN**2


class _Tap(torch.autograd.Function):
    """Passes an output on, and hands its gradient to `weigh`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weigh: _Weigh, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.weigh = weigh
        ctx.save_for_backward(output, *inputs)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        output, *inputs = (tensor.detach() for tensor in ctx.saved_tensors)
        ctx.weigh(gradient, output, *inputs)
        return None, None, gradient, *(None for _ in inputs)


def _recomputed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Keeps only the block's input, and runs it again on the way back."""
    return checkpoint(
        functools.partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), widening(block)),
    )
