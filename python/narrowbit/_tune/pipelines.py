"""A diffusion pipeline as the subject of a search."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from narrowbit._api import load
from narrowbit._calibration import Progress, Study
from narrowbit._calibration.channel_flow import tensors_in
from narrowbit._calibration.even_sample import EvenSample
from narrowbit._calibration.memo import Memo
from narrowbit._device import choose_device
from narrowbit._diffusion import is_pipeline, quantize_pipeline
from narrowbit._diffusion.calibration_file import as_jsonl
from narrowbit._diffusion.components import models_of
from narrowbit._diffusion.quantizing import checked_calls, chosen_parts
from narrowbit._file_names import CALIBRATION_FILE
from narrowbit._nn import SCHEMES
from narrowbit._nn.census import scheme_name
from narrowbit._plan import Plan
from narrowbit._quality.optimizing import optimize_by_default
from narrowbit._quality.results import Case
from narrowbit._quality.visual import gate_pipelines, pipelines
from narrowbit._quality.visual.lpips import Lpips
from narrowbit._quality.visual.rendering import render
from narrowbit._tune.identity import settings_of
from narrowbit._tune.prompts import Prompts
from narrowbit._tune.request import Request
from narrowbit._tune.sensitivity import Probe, random_signs

_RENDERINGS = ("Rendering the reference", "Rendering the candidate")
_Call = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]  # of a denoiser


class PipelineSubject:
    harm = "Relative squared error of the denoiser's output"
    harm_is_score = False
    smooths = False

    def __init__(self, given: Any, request: Request, progress: Progress) -> None:
        self.name, self._request = pipelines.name_of(given), request
        scoring = ("backbone", "backbone_weights", "full_resolution")
        self._scoring = {key: request.gate[key] for key in scoring if key in request.gate}
        # Missing weights should not show only after the calibration.
        Lpips(self._scoring.get("backbone", "alex"), self._scoring.get("backbone_weights"), False)
        progress("Loading", 0, 0)
        self.whole = _opened(given, request.device)
        if any(map(scheme_name, models_of(self.whole).values())):
            raise ValueError(f"{self.name} is quantized already; start from the float model")
        pipelines.twin_of(self.whole)  # which refuses one that offloads
        self.model: nn.Module
        self.model, self._choice = chosen_parts(self.whole, SCHEMES["int8"], request.skip, None)
        self.skip = self._choice.skip
        self._prompts = Prompts.chosen(self.whole, request)
        self.study_inputs()  # which checks them
        self._jsonl = as_jsonl(self._prompts.calibration)
        self.calibration_source = CALIBRATION_FILE if self._jsonl else "inputs"

    def identity(self) -> object:
        search = self._prompts.search
        data = self._prompts.calibration, search.prompts, search.seeds, vars(search.settings)
        schedulers = (one for name, one in self.whole.components.items() if "scheduler" in name)
        return data, self._scoring, [(type(one).__name__, settings_of(one)) for one in schedulers]

    def prepare(self, memo: Memo, progress: Progress) -> None:
        """Prompts need no preparing."""

    def plan_inputs(self) -> Any:
        return self._prompts.calibration

    def study_inputs(self) -> Any:
        return checked_calls(self.whole, self._prompts.calibration, self._choice)

    def probes(self) -> Sequence[Probe]:
        return [output_probe(*pair) for pair in enumerate(self._denoiser_calls)]

    def run_workload(self) -> None:
        for call in {call[0]: call for call in self._denoiser_calls}.values():
            _run(call)

    def candidate(self, plan: Plan, study: Study) -> Any:
        twin = pipelines.twin_of(self.whole)
        quantize_pipeline(twin, plan, study=study)
        return twin

    def measure(self, candidate: Any, progress: Progress) -> float:
        case = self._compare(candidate, self._prompts.search, progress)
        return next(metric.value for metric in case.metrics if metric.key == "lpips")

    def gate(self, candidate: Any, progress: Progress) -> Case:
        optimize_by_default(candidate)
        return self._compare(candidate, self._prompts.gate, progress)

    def add_calibration(self, folder: Path) -> None:
        if self._jsonl:
            (folder / CALIBRATION_FILE).write_text(self._jsonl, encoding="utf-8")

    def save(
        self, candidate: Any, folder: Path, add_files: Callable[[Path], None], *, force: bool
    ) -> None:
        from narrowbit._diffusion.checkpoint.saving import save_with  # which needs diffusers

        save_with(candidate, folder, add_files, force=force)

    def _compare(self, candidate: Any, jobs: Any, progress: Progress) -> Case:
        def advance(stage: str, done: int, total: int) -> None:
            if stage in _RENDERINGS:
                progress(stage, _RENDERINGS.index(stage) * total + done, 2 * total)

        rendering = ("size", "steps", "frames", "options")
        return gate_pipelines(
            self.whole,
            candidate,
            prompts=jobs.prompts,
            seeds=jobs.seeds,
            limit=self._request.limit,
            progress=advance,
            **self._scoring,
            **{key: value for key, value in self._request.gate.items() if key in rendering},
        )

    @functools.cached_property
    def _denoiser_calls(self) -> list[_Call]:
        """Those of some steps, from the first to the last, of each of the search's renderings."""
        samples: list[EvenSample[_Call]] = []

        def keep(denoiser: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            samples[-1].offer(lambda: _copied((denoiser, args, kwargs)))

        with ExitStack() as hooks:
            for denoiser in self.model.children():
                hooks.enter_context(denoiser.register_forward_pre_hook(keep, with_kwargs=True))
            for prompt, seed in self._prompts.search:
                samples.append(EvenSample())
                render(self.whole, prompt, seed, self._prompts.search.settings)
        return [call for sample in samples for call in sample]


def _opened(given: Any, device: str | None) -> Any:
    """A source is loaded as `narrowbit quantize` loads it, so that its plan replays exactly."""
    if is_pipeline(given):
        pipelines.choose_placement([given], device, None, False)  # which checks the device
        return given
    place = choose_device(device)
    pipeline = load(given)
    try:
        return pipeline.to(place)
    except torch.OutOfMemoryError:
        raise ValueError(f"{given} does not fit on {place}") from None


def _copied(call: _Call) -> _Call:
    """A model may write to its inputs, and a pipeline to its latents."""
    args, kwargs = tree_map_only(Tensor, Tensor.clone, call[1:])
    return call[0], args, kwargs


def _run(call: _Call) -> list[Tensor]:
    denoiser, args, kwargs = _copied(call)
    return [one for one in tensors_in(denoiser(*args, **kwargs)) if one.is_floating_point()]


def output_probe(seed: int, call: _Call) -> Probe:
    """With random signs, the mean square of a change in it is the relative squared error."""

    def run() -> Tensor:
        output = torch.cat([one.flatten() for one in _run(call)]).float()
        size: Tensor = output.detach().norm().clamp_min(1e-30)
        return output @ random_signs(output, seed) / size

    return Probe(run, stretches=1)  # a picture's tokens are alike, and so are their errors
