"""Each quantized layer's own error: its output on inputs that the reference's layer had.

The reference is recorded first and the candidate is tried later, so that the two need not be in
memory together.
"""

import functools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._calibration.folds import find_folds
from narrowbit._calibration.inputs import Batch
from narrowbit._nn import SCHEMES
from narrowbit._nn.census import scheme_name
from narrowbit._nn.float_experts import is_float_experts
from narrowbit._nn.float_layers import is_float_linear, weight_of
from narrowbit._quality.results import LayerError
from narrowbit._selection.layers import select_layers

ROWS = 32
_log = logging.getLogger("narrowbit")


class LayerProbe:
    """Holds `ROWS` rows of each layer's input and output on the CPU, and nothing of the model."""

    def __init__(self) -> None:
        self._calls: dict[str, list[tuple[Tensor, ...]]] = defaultdict(list)  # inputs, then output
        self._consumers: dict[str, dict[str, Tensor]] = {}  # as in a `Fold`, by its source
        self._gains: dict[str, tuple[Tensor, float]] = {}  # a norm's weight and its offset

    @contextmanager
    def recording(self, reference: nn.Module, calls: int = 1) -> Iterator[None]:
        """Spreads the rows over each layer's first `calls` calls. This slows the model down."""
        stride, rows = math.ceil(calls / ROWS), max(ROWS // calls, 1)
        counts: Counter[str] = Counter()

        def record(name: str, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            tensors = (*inputs, output)
            if not inputs or not all(isinstance(one, Tensor) and one.numel() for one in tensors):
                return
            call = counts[name]
            counts[name] += 1
            if call < calls and call % stride == 0:
                self._calls[name].append(tuple(_some_rows(one, rows) for one in tensors))

        with ExitStack() as hooks:
            for name, module in reference.named_modules():
                if is_float_linear(module) or is_float_experts(name, module):
                    hook = functools.partial(record, name)
                    hooks.enter_context(module.register_forward_hook(hook))
            yield

    @torch.no_grad()
    def expect_smoothing(self, reference: nn.Module, example: Batch) -> None:
        """Runs `example` to find where a candidate may have moved factors between layers.

        Without this, a smoothed layer would be given inputs on the wrong scale.
        """
        layers = select_layers(reference, SCHEMES["int8"], None, is_loaded=False).layers
        try:
            folds = find_folds(reference, layers, example)
        except ValueError as error:  # calibration refuses such a model too
            _log.debug("layer errors assume no smoothing: %s", error)
            return
        for fold in folds:
            self._consumers[fold.source] = fold.consumers
            if fold.norm is not None:
                weight = _on_cpu(cast(Tensor, fold.norm.module.weight))
                self._gains[fold.source] = weight, fold.norm.gain_offset

    @torch.no_grad()
    def errors(self, candidate: nn.Module, prefix: str = "") -> tuple[LayerError, ...]:
        """|output - reference's| / |reference's| of each quantized layer, in the order they ran."""
        modules = {name: one for name, one in candidate.named_modules() if self._fits(name, one)}
        divisors = self._norm_divisors(modules)
        errors = []
        for name in filter(modules.__contains__, self._calls):
            scheme = scheme_name(modules[name])
            if scheme is None and name not in self._consumers:
                continue
            output, expected = self._replay(name, modules[name], divisors.get(name))
            if name in self._consumers:
                factors = _channel_factors(output, expected)
                if self._are_taken_up(name, factors, modules):
                    output = output * factors
                    divisors |= self._of_consumers(name, factors)
            if scheme is not None:
                errors.append(LayerError(prefix + name, scheme, _relative_error(output, expected)))
        return tuple(errors)

    def _fits(self, name: str, module: nn.Module) -> bool:
        """A candidate of another architecture may have other layers under the same names."""
        if name not in self._calls:
            return True
        rows, *routes, output = self._calls[name][0]
        if routes:
            return True
        if is_float_linear(module):
            return weight_of(module).shape == (output.shape[1], rows.shape[1])
        sizes = (getattr(module, f"{side}_features", None) for side in ("in", "out"))
        return tuple(sizes) == (rows.shape[1], output.shape[1])

    def _norm_divisors(self, modules: dict[str, nn.Module]) -> dict[str, Tensor]:
        divisors: dict[str, Tensor] = {}
        for name, (weight, offset) in self._gains.items():
            own = getattr(modules.get(name), "weight", None)
            if own is not None and own.shape == weight.shape and not own.is_meta:
                factors = _usable((weight + offset) / (_on_cpu(own) + offset))
                divisors |= self._of_consumers(name, factors)
        return divisors

    def _of_consumers(self, source: str, factors: Tensor) -> dict[str, Tensor]:
        return {name: factors[columns] for name, columns in self._consumers[source].items()}

    def _are_taken_up(self, source: str, factors: Tensor, modules: dict[str, nn.Module]) -> bool:
        """Whether the next layer undoes `factors`. If not, they are damage and not smoothing."""
        name, divisor = next(iter(self._of_consumers(source, factors).items()))
        if name not in modules or name not in self._calls:
            return False

        def error(divisor: Tensor | None) -> float:
            output, expected = self._replay(name, modules[name], divisor)
            if name in self._consumers:
                output = output * _channel_factors(output, expected)
            return _relative_error(output, expected)

        return error(divisor) < error(None)

    def _replay(self, name: str, layer: nn.Module, divisor: Tensor | None) -> tuple[Tensor, Tensor]:
        """The layer's output and the reference's, in fp32 on the CPU."""
        rows, *routes, expected = map(torch.cat, zip(*self._calls[name], strict=True))
        weight = next(layer.parameters())
        dtype = weight.dtype if is_float_linear(layer) else rows.dtype
        rows = (rows if divisor is None else rows / divisor).to(dtype)
        device = "cpu" if weight.is_meta else weight.device  # an offloaded layer fetches its input
        return _on_cpu(layer(*(one.to(device) for one in (rows, *routes)))), expected.float()


def _some_rows(tensor: Tensor, count: int) -> Tensor:
    """From the middles of equal parts, so rarely the first token, whose values are extreme."""
    rows = tensor.detach().reshape(-1, tensor.shape[-1])
    step = max(len(rows) // count, 1)
    return rows[step // 2 :: step][:count].to("cpu", copy=True)


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32, copy=True)


def _channel_factors(output: Tensor, expected: Tensor) -> Tensor:
    return _usable(expected.norm(dim=0) / output.norm(dim=0))


def _usable(factors: Tensor) -> Tensor:
    return torch.where(factors.isfinite() & (factors > 0), factors, 1.0)


def _relative_error(output: Tensor, expected: Tensor) -> float:
    error, total = ops.squared_error(output, expected).tolist()
    return math.sqrt(error / total) if total else math.inf if error else 0.0
