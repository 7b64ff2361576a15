"""`narrowbit.tune`."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from narrowbit._calibration import Progress
from narrowbit._calibration.memo import no_memo
from narrowbit._checkpoint.folder import check_destination
from narrowbit._checkpoint.models import quiet_transformers
from narrowbit._diffusion import quiet_diffusers
from narrowbit._file_names import CALIBRATION_FILE, PLAN_FILE, REPORT_FILES
from narrowbit._nn.compiled import uncompiled
from narrowbit._optimize import unfused
from narrowbit._plan import Plan
from narrowbit._quality import suite
from narrowbit._quality.comparison import kind_of
from narrowbit._quality.options import Spelling
from narrowbit._quality.visual.rendering import without_progress_bar
from narrowbit._tune.identity import identity_of
from narrowbit._tune.language import LanguageSubject
from narrowbit._tune.pipelines import PipelineSubject
from narrowbit._tune.request import Request
from narrowbit._tune.subject import Subject, check_searchable
from narrowbit._tune.survey import survey
from narrowbit._tune.timeline import Timeline
from narrowbit._tune.tuning import Tuner, UnmetLimitError
from narrowbit._tune.work_folder import WorkFolder

_File = str | os.PathLike[str]


def tune(
    model: Any,
    output: _File | None = None,
    *,
    max_kl: float | None = None,
    max_ppl_ratio: float | None = None,
    max_lpips: float | None = None,
    max_size: int | str | None = None,
    goal: str = "size",
    schemes: str | Sequence[str] | None = None,
    tokens_per_call: int | None = None,
    calibration: _File | Iterable[Any] | None = None,
    skip: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    force: bool = False,
    seeds: int | Sequence[int] | None = None,
    text: _File | None = None,
    tokenizer: Any = None,
    max_tokens: int | None = None,
    window: int | None = None,
    prompts: str | Sequence[str] | None = None,
    prompt_file: _File | None = None,
    size: str | tuple[int, int] | None = None,
    steps: int | None = None,
    frames: int | None = None,
    options: Mapping[str, Any] | None = None,
    backbone: str | None = None,
    backbone_weights: _File | None = None,
    full_resolution: bool = False,
) -> Plan:
    """Finds the smallest or fastest plan within a limit on quality, or the best within `max_size`.

    `model` is a causal language model or a diffusion pipeline: an object, which is left as it was,
    or a folder or a hub id. `narrowbit.quantize(model, plan)` applies the result, and `plan.report`
    is the gate's report on it. With `output`, the checkpoint, the plan and the report are written
    to that folder, and an interrupted search resumes.

    The options are those of `narrowbit tune`; from `seeds` on, they are the gate's. If no plan
    meets the limit, this raises `UnmetLimitError`, which holds the closest.
    """
    given = {
        name: one for name, one in locals().items() if name not in ("model", "output", "force")
    }
    return run_tune(model, output, given, suite.spell, lambda *_: None, force=force)


def run_tune(
    model: Any,
    output: _File | None,
    given: Mapping[str, Any],
    spell: Spelling,
    progress: Progress,
    *,
    force: bool,
) -> Plan:
    """`progress` gets that of the whole search."""
    model, progress = uncompiled(model), Timeline(progress)
    kind = kind_of("model", model)
    if kind == "images or clips":
        raise ValueError(f"tune needs a language model or a pipeline, and not {kind}")
    request = Request.checked(kind, given, spell)
    target = (
        None if output is None else check_destination(output, force=force, source=_origin(model))
    )
    folder = None if target is None else WorkFolder(target)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # sensitivity needs gradients
        stack.enter_context(torch.no_grad())
        stack.enter_context(quiet_transformers())
        subject: Subject
        if kind == "pipelines":
            stack.enter_context(quiet_diffusers())
            subject = PipelineSubject(model, request, progress)
            stack.enter_context(without_progress_bar(subject.whole))
        else:
            subject = LanguageSubject(model, request, progress)
        check_searchable(subject)
        memo = no_memo if folder is None else folder.memo(identity_of(subject))
        with unfused(subject.whole):
            surveyed = survey(subject, request, memo, progress)
        outcome = Tuner(subject, request, surveyed, memo, progress).run()

        def add_findings(place: Path) -> None:
            outcome.plan.save(place / PLAN_FILE)
            subject.add_calibration(place)
            for name in REPORT_FILES:
                outcome.plan.report.save(place / name)

        if not outcome.plan.report.passed:
            if folder is not None:
                add_findings(folder.path)
            raise UnmetLimitError(outcome.plan)
        if target is not None and folder is not None:
            progress("Saving", 0, 0)
            subject.save(outcome.candidate, target, add_findings, force=force)
            folder.remove(PLAN_FILE, CALIBRATION_FILE, *REPORT_FILES)
    return outcome.plan


def _origin(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return os.path.expanduser(model)
    return str(getattr(model, "name_or_path", None) or "")
