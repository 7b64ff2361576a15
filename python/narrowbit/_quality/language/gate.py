"""Compares two language models' predictions on the same text."""

import os
import sys
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit._calibration import Progress, sampling
from narrowbit._calibration.text import context_length
from narrowbit._optimize import is_optimized
from narrowbit._quality import intervals
from narrowbit._quality.language import figures, scoring
from narrowbit._quality.language import text as texts
from narrowbit._quality.language.contenders import Contender, Quantization, common_device
from narrowbit._quality.language.windows import WINDOW
from narrowbit._quality.optimizing import checked_wish, optimize_candidate
from narrowbit._quality.results import Case, Setting

MAX_TOKENS = 8192
MAX_KL = 0.05


def gate_language(
    reference: Any,
    candidate: Any = None,
    *,
    progress: Progress,
    scheme: str | None = None,
    calibration: Any = None,
    skip: list[str] | None = None,
    include: list[str] | None = None,
    attention: str | None = None,
    optimize: bool | None = None,
    text: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    max_tokens: int = MAX_TOKENS,
    window: int | None = None,
    seeds: list[int] | None = None,
    max_kl: float = MAX_KL,
    max_ppl_ratio: float | None = None,
    device: str | None = None,
    dtype: torch.dtype | None = None,
) -> Case:
    """Takes a `candidate` or a `scheme`. Whatever can be checked is, before weights are read."""
    seed = _checked_seed(seeds, text)
    optimize = checked_wish(optimize, candidate if isinstance(candidate, nn.Module) else None)
    choices = {"skip": skip, "include": include, "attention": attention}
    recipe = None if scheme is None else Quantization.checked(scheme, calibration, choices)
    text_name, content = (
        ("sampled from the reference", "") if text is None else texts.named_text(text)
    )
    contenders = [Contender("reference", reference)]
    if recipe is None:
        contenders.append(Contender("candidate", candidate))
    tokenizer = _common_tokenizer(tokenizer, contenders, content)
    if text is not None and tokenizer is None:
        raise ValueError(f"{contenders[0].name} has no tokenizer, which scoring a text needs")
    place = common_device(device, contenders)
    window = _checked_window(window, max_tokens, contenders)
    vocabulary, count = _common_vocabulary(contenders), max_tokens // window
    if text is not None:
        windows = texts.text_to_windows(tokenizer, text_name, content, count, window)
        _check_tokens(windows, vocabulary)

    progress("Loading", 0, 0)
    loaded = [contender.load(place, dtype) for contender in contenders]
    reference = loaded[0]
    settings: dict[str, Setting] = {"device": str(place), "dtype": _dtype_names(loaded)}
    if recipe is None:
        candidate, candidate_name = loaded[1], contenders[1].name
    else:
        candidate, calibrated_on = recipe.apply(reference, tokenizer, progress)
        candidate_name = f"{contenders[0].name} in {scheme}"
        asked = {"scheme": scheme, "calibration": calibrated_on, **choices}
        settings |= {key: value for key, value in asked.items() if value}
    settings["text"] = text_name
    if text is None:
        windows = _sample(reference, tokenizer, count, window, seed, progress)
        settings["seeds"] = [seed]

    with scoring.running(reference), scoring.running(candidate):
        optimize_candidate(candidate, optimize)
        layers = scoring.warm_up(reference, candidate, windows)
        scores, reference_cost, candidate_cost = scoring.score(
            reference, candidate, windows, progress
        )
    settings |= {"windows": len(windows), "window": window, "scored_tokens": scores.kl.size}
    settings["optimized"] = is_optimized(candidate)
    settings["bootstrap_seed"] = intervals.SEED
    if any(map(scoring.is_widened, loaded)):
        settings["16-bit products"] = "widened to fp32"
    return Case(
        id=scheme or candidate_name,
        task="text",
        reference=contenders[0].name,
        candidate=candidate_name,
        metrics=figures.metrics(scores, max_kl, max_ppl_ratio),
        settings=settings,
        reference_cost=reference_cost,
        candidate_cost=candidate_cost,
        passages=figures.worst_passages(scores.kl, windows, tokenizer),
        layers=layers,
        faults=figures.faults(scores),
    )


def _checked_seed(seeds: list[int] | None, text: object) -> int:
    if seeds is None:
        return texts.SEED
    if text is not None:
        raise ValueError("a seed has no use with a given text, as nothing is sampled")
    if len(seeds) > 1:
        raise ValueError("the language gate takes one seed; for a larger sample, score more tokens")
    if seeds[0] % 2**32 == sampling.SEED:
        raise ValueError(f"seed {seeds[0]} is calibration's, which would flatter the candidate")
    return seeds[0]


def _common_tokenizer(given: Any, contenders: list[Contender], text: str) -> Any:
    """A checkpoint without a tokenizer is taken to share the other's."""
    own = [one.tokenizer for one in contenders if one.tokenizer is not None]
    if len(own) == 2 and (difference := texts.tokenizer_difference(own[0], own[1], text)):
        names = " and ".join(one.name for one in contenders)
        raise ValueError(f"{names} have different tokenizers: {difference}")
    return next(iter(own), None) if given is None else given


def _checked_window(window: int | None, max_tokens: int, models: list[Contender]) -> int:
    context = min(context_length(model, sys.maxsize) for model in models)
    window = window or min(WINDOW, context)
    if window > context:
        raise ValueError(f"the window is {window} tokens, but a model's context holds {context}")
    if max_tokens < window:
        raise ValueError(
            f"too little text: {max_tokens} tokens are allowed, but one window takes {window}; "
            "allow more, or choose a shorter window"
        )
    return window


def _common_vocabulary(models: list[Contender]) -> int:
    sizes = [model.vocabulary for model in models]
    if sizes[0] != sizes[-1]:
        raise ValueError(
            f"the models have different tokenizers or vocabularies: the reference predicts "
            f"{sizes[0]} tokens and the candidate {sizes[-1]}"
        )
    return sizes[0]


def _check_tokens(windows: Tensor, vocabulary: int) -> None:
    if (largest := int(windows.max())) >= vocabulary:
        raise ValueError(
            f"the tokenizer gives token {largest}, but the models have only {vocabulary}; "
            "they do not belong together"
        )


def _sample(
    model: Any, tokenizer: Any, count: int, window: int, seed: int, progress: Progress
) -> Tensor:
    try:
        with scoring.running(model):
            return texts.sampled_windows(model, tokenizer, count, window, seed, progress)
    except sampling.NonFiniteLogitsError:
        raise ValueError("the reference gives NaN or infinite logits, so writes no text") from None


def _dtype_names(models: list[Any]) -> str:
    return " and ".join(dict.fromkeys(str(one.dtype).removeprefix("torch.") for one in models))
