"""Per-layer errors of a pipeline's denoisers, taken from a run that the gate makes anyway."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from narrowbit._diffusion import denoisers
from narrowbit._quality.layer_errors import LayerProbe
from narrowbit._quality.results import LayerError


class LayerWatch:
    def __init__(self) -> None:
        self._probes: dict[str, LayerProbe] = defaultdict(LayerProbe)

    @contextlib.contextmanager
    def recording(self, reference: Any, steps: int | None) -> Iterator[None]:
        """Takes two calls of each denoiser: the first, which sees pure noise, and a later one."""
        with contextlib.ExitStack() as hooks:
            for name, denoiser in denoisers(reference).items():
                recording = hooks.enter_context(contextlib.ExitStack())
                hook = _recorder(self._probes[name], (0, (steps or 0) // 2), recording)
                hooks.enter_context(denoiser.register_forward_pre_hook(hook))
            yield

    def errors(self, candidate: Any) -> tuple[LayerError, ...]:
        return tuple(
            error
            for name, denoiser in denoisers(candidate).items()
            for error in self._probes[name].errors(denoiser, prefix=f"{name}.")
        )


def _recorder(
    probe: LayerProbe, chosen: tuple[int, ...], recording: contextlib.ExitStack
) -> Callable[[nn.Module, Any], None]:
    calls = itertools.count()

    def before_call(denoiser: nn.Module, arguments: Any) -> None:
        recording.close()
        if next(calls) in chosen:
            recording.enter_context(probe.recording(denoiser))

    return before_call
