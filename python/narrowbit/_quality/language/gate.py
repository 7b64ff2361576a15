"""Compares two language models' predictions on the same text."""

import dataclasses
from typing import Any

import torch
from torch import nn

from narrowbit._calibration import Progress
from narrowbit._calibration.inputs import input_device
from narrowbit._optimize import is_optimized
from narrowbit._plan import Plan
from narrowbit._quality import intervals
from narrowbit._quality.int8_attention import forcing_int8_attention
from narrowbit._quality.language import figures, scoring
from narrowbit._quality.language.contenders import Contender, common_device
from narrowbit._quality.language.material import Material
from narrowbit._quality.language.quantization import Quantization
from narrowbit._quality.optimizing import checked_wish, optimize_candidate
from narrowbit._quality.options import scheme_label, scheme_setting
from narrowbit._quality.results import Case, Setting
from narrowbit.ops._arguments import dtype_name

MAX_KL = 0.05


def gate_language(
    reference: Any,
    candidate: Any = None,
    *,
    progress: Progress,
    scheme: str | Plan | None = None,
    calibration: Any = None,
    skip: list[str] | None = None,
    include: list[str] | None = None,
    attention: str | None = None,
    optimize: bool | None = None,
    max_kl: float = MAX_KL,
    max_ppl_ratio: float | None = None,
    device: str | None = None,
    dtype: torch.dtype | None = None,
    **text_options: Any,
) -> Case:
    """Takes a `candidate` or a `scheme`. Whatever can be checked is, before weights are read.

    `text_options` are those of `Material`.
    """
    optimize = checked_wish(optimize, candidate if isinstance(candidate, nn.Module) else None)
    choices = {"skip": skip, "include": include, "attention": attention}
    recipe = None if scheme is None else Quantization.checked(scheme, calibration, choices)
    contenders = [Contender("reference", reference)]
    if recipe is None:
        contenders.append(Contender("candidate", candidate))
    material = Material(contenders, **text_options)
    if recipe is not None and recipe.text is not None:
        material.check_unscored(recipe.calibration, recipe.text)
    place = common_device(device, contenders)

    progress("Loading", 0, 0)
    loaded = [contender.load(place, dtype) for contender in contenders]
    reference, name = loaded[0], contenders[0].name
    settings: dict[str, Setting] = {"device": str(place)}
    if scheme is None or recipe is None:
        candidate, candidate_name = loaded[1], contenders[1].name
    else:
        candidate, calibrated_on = recipe.apply(reference, material.tokenizer, progress)
        candidate_name = f"{name} in {scheme_label(scheme)}"
        asked = {**scheme_setting(scheme), "calibration": calibrated_on, **choices}
        settings |= {key: value for key, value in asked.items() if value}
    limits = {"max_kl": max_kl, "max_ppl_ratio": max_ppl_ratio}
    case = judge(reference, candidate, material, progress, optimize=optimize, **limits)
    return dataclasses.replace(
        case,
        id=candidate_name if scheme is None else scheme_label(scheme),
        reference=name,
        candidate=candidate_name,
        settings={**case.settings, **settings},
    )


def judge(
    reference: Any,
    candidate: Any,
    material: Material,
    progress: Progress,
    *,
    optimize: bool | None,
    max_kl: float | None,
    max_ppl_ratio: float | None,
) -> Case:
    """Scores two loaded models, and leaves the case's names to the caller."""
    windows = material.windows(reference, progress)
    with scoring.running(reference), scoring.running(candidate):
        optimize_candidate(candidate, optimize)
        with forcing_int8_attention([candidate]) as attention:
            layers = scoring.warm_up(reference, candidate, windows)
            scores, *costs = scoring.score(reference, candidate, windows, progress)
    dtypes = (dtype_name(one.dtype) for one in (reference, candidate))
    settings: dict[str, Setting] = {
        "device": str(input_device(reference)),
        "dtype": " and ".join(dict.fromkeys(dtypes)),
        **material.settings,
        "windows": len(windows),
        "window": material.window,
        "scored_tokens": scores.kl.size,
        "optimized": is_optimized(candidate),
        **attention,
        "bootstrap_seed": intervals.SEED,
    }
    if any(map(scoring.is_widened, (reference, candidate))):
        settings["16-bit products"] = "widened to fp32"
    return Case(
        id="",
        task="text",
        reference="",
        candidate="",
        metrics=figures.metrics(scores, max_kl, max_ppl_ratio),
        settings=settings,
        reference_cost=costs[0],
        candidate_cost=costs[1],
        passages=figures.worst_passages(scores.kl, windows, material.tokenizer),
        layers=layers,
        faults=figures.faults(scores),
    )
