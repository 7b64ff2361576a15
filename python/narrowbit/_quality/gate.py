"""`narrowbit.gate`."""

import dataclasses
import gc
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from narrowbit._calibration import Progress
from narrowbit._errors import describe_error
from narrowbit._plan.plan import Plan, names_plan
from narrowbit._quality import suite
from narrowbit._quality.comparison import compare
from narrowbit._quality.options import OPTIONS, Spelling, checked_options
from narrowbit._quality.reports import Report
from narrowbit._quality.results import Case

_File = str | os.PathLike[str]
_log = logging.getLogger("narrowbit")


def gate(
    reference: Any,
    candidate: Any = None,
    *,
    scheme: _File | Plan | Mapping[str, Any] | None = None,
    calibration: _File | Iterable[Any] | None = None,
    skip: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    attention: str | None = None,
    optimize: bool | None = None,
    seeds: int | Sequence[int] | None = None,
    dtype: str | torch.dtype | None = None,
    task: str | None = None,
    device: str | torch.device | None = None,
    text: _File | None = None,
    tokenizer: Any = None,
    max_tokens: int | None = None,
    window: int | None = None,
    max_kl: float | None = None,
    max_ppl_ratio: float | None = None,
    prompts: str | Sequence[str] | None = None,
    prompt_file: _File | None = None,
    size: str | tuple[int, int] | None = None,
    steps: int | None = None,
    frames: int | None = None,
    options: Mapping[str, Any] | None = None,
    offload: bool = False,
    noise_floor: bool = False,
    max_lpips: float | None = None,
    backbone: str | None = None,
    backbone_weights: _File | None = None,
    full_resolution: bool = False,
    value_range: tuple[float, float] | None = None,
    select: str | Sequence[str] = (),
) -> Report:
    """Compares `reference` with `candidate`, or with itself in `scheme`: a name or a plan.

    The two are causal language models, diffusion pipelines, images or clips: objects, which are
    left as they were, or paths or hub ids. The report is true if the candidate is within the
    limits, so `assert narrowbit.gate(model, scheme="fp8")` is a test. A quantized candidate that
    the gate loads or makes is optimized, unless `optimize` is False; an object runs as it is.

    The options are those of `narrowbit gate`. Bad input, or an option that does not apply to what
    is compared, raises `ValueError` or `OSError`. A path ending in `.toml` is a suite, of which
    `select` picks cases; a case that cannot run fails, with the cause in its `error`.
    """
    given = {name: value for name, value in locals().items() if name in OPTIONS}
    if names_plan(scheme):
        given["plan"] = given.pop("scheme")
    patterns = [select] if isinstance(select, str) else select
    return run_gate(reference, candidate, given, patterns, suite.spell, lambda *_: None)


def run_gate(
    reference: Any,
    candidate: Any,
    given: Mapping[str, Any],
    select: Sequence[str],
    spell: Spelling,
    progress: Progress,
    on_unfinished: Callable[[Report], None] = lambda report: None,
) -> Report:
    """Before each case of a suite, `on_unfinished` gets the results so far."""
    if not suite.is_suite(reference):
        if select:
            raise ValueError(f"{spell('select')} picks cases of a suite, which is a .toml file")
        return Report([compare(reference, candidate, given, spell, progress)])
    if candidate is not None:
        raise ValueError("a suite names its own candidates, so give it alone")
    cases = suite.read_suite(Path(reference).expanduser(), select, checked_options(given, spell))
    results = [_not_run(case, "the run ended before this case did") for case in cases]
    for index, case in enumerate(cases):
        on_unfinished(Report(results))
        results[index] = _run_case(case, progress)
        gc.collect()  # models hold cycles, and the next case needs their memory
    return Report(results)


def _run_case(case: suite.SuiteCase, progress: Progress) -> Case:
    def own_progress(stage: str, done: int, total: int) -> None:
        progress(f"{case.id}: {stage}", done, total)

    try:
        result = compare(case.model, case.candidate, case.options, suite.spell, own_progress)
    except Exception as error:  # whatever a model raises, the other cases still run
        _log.debug("case %s failed", case.id, exc_info=True)
        return _not_run(case, describe_error(error))
    return dataclasses.replace(result, id=case.id)


def _not_run(case: suite.SuiteCase, cause: str) -> Case:
    is_visual = any(
        "language models" not in OPTIONS[key][0] for key in case.options.keys() & OPTIONS
    )
    task: Any = case.options.get("task") or ("image" if is_visual else "text")
    scheme = case.options.get("scheme") or case.options.get("plan")
    candidate = case.candidate or f"{case.model} in {scheme}"
    return Case(case.id, task, case.model, candidate, error=cause)
