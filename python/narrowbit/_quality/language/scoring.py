"""Runs both models over the windows, and keeps four numbers of each scored token."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._calibration import Progress
from narrowbit._calibration.inputs import Batch, input_device
from narrowbit._calibration.running import evaluating
from narrowbit._nn.census import scheme_name
from narrowbit._quality.costs import Meter
from narrowbit._quality.language.windows import scored_logits, scored_tokens
from narrowbit._quality.layer_errors import LayerProbe
from narrowbit._quality.results import Cost, LayerError

# Layers are tried on the starts of a few windows, which costs about 1% of the default text.
_PROBE_WINDOWS, _PROBE_TOKENS = 2, 32
_TRACED_TOKENS = 4


@dataclass(frozen=True)
class Scores:
    """Each array is [windows, scored tokens]."""

    reference_loss: NDArray[np.float64]
    candidate_loss: NDArray[np.float64]
    kl: NDArray[np.float64]
    agrees: NDArray[np.bool_]


@contextmanager
def running(model: nn.Module) -> Iterator[None]:
    """Only a CPU without 16-bit products gets them widened, as that changes a model's speed."""
    with evaluating(model, widen=is_widened(model)):
        yield


def is_widened(model: Any) -> bool:
    kind = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(model.dtype)
    is_cpu = input_device(model).type == "cpu"
    return kind is not None and is_cpu and not _has_native_products(kind)


def _has_native_products(kind: str) -> bool:
    # oneDNN also claims bf16 on any AVX-512, where it emulates it at a third of fp32's speed.
    if kind == "bf16" and torch.cpu._is_avx512_supported():
        return bool(torch.cpu._is_avx512_bf16_supported())
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{kind}_supported", lambda: False)()


def warm_up(reference: nn.Module, candidate: nn.Module, windows: Tensor) -> tuple[LayerError, ...]:
    """Runs each model once before it is timed, and finds the layers' errors on the way."""
    example = Batch((windows[:_PROBE_WINDOWS, :_PROBE_TOKENS],), {})
    example.run(candidate, needs_output=False)
    probe = LayerProbe()
    with probe.recording(reference):
        example.run(reference, needs_output=False)
    if scheme_name(candidate) is None:
        return ()
    probe.expect_smoothing(reference, Batch((windows[:1, :_TRACED_TOKENS],), {}))
    return probe.errors(candidate)


def score(
    reference: nn.Module, candidate: nn.Module, windows: Tensor, progress: Progress
) -> tuple[Scores, Cost, Cost]:
    """The models take turns, so that only one window's logits are ever held."""
    shape = scored_tokens(windows).shape
    scores = Scores(np.empty(shape), np.empty(shape), np.empty(shape), np.empty(shape, np.bool_))
    meters = [Meter([model], input_device(model)) for model in (reference, candidate)]
    for index, window in enumerate(windows):
        progress("Scoring", index, len(windows))
        found = _compare((reference, candidate), meters, window)
        scores.reference_loss[index] = found.reference_loss.cpu().numpy()
        scores.candidate_loss[index] = found.candidate_loss.cpu().numpy()
        scores.kl[index] = found.kl.cpu().numpy()
        agrees = (found.reference_top == found.candidate_top) & ~found.kl.isnan()
        scores.agrees[index] = agrees.cpu().numpy()
    return scores, meters[0].cost(windows.numel()), meters[1].cost(windows.numel())


def _compare(
    models: tuple[nn.Module, nn.Module], meters: list[Meter], window: Tensor
) -> ops.LogitComparison:
    logits = []
    for model, meter in zip(models, meters, strict=True):
        with meter.measuring():
            logits.append(scored_logits(model, window))
    expected, found = logits
    device = expected.device
    return ops.compare_logits(expected, found.to(device), scored_tokens(window).to(device))
