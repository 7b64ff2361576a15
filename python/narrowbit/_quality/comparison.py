"""Runs one comparison, with the gate that suits what is compared."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from narrowbit._calibration import Progress
from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.models import quiet_transformers
from narrowbit._diffusion import is_pipeline, source_kind
from narrowbit._diffusion.calibration_file import prompt_lines
from narrowbit._diffusion.quiet import quiet_diffusers
from narrowbit._plan.plan import as_plan
from narrowbit._quality import visual
from narrowbit._quality.language.gate import gate_language
from narrowbit._quality.options import Kind, Spelling, check_candidate, check_kind, checked_options
from narrowbit._quality.results import Case
from narrowbit._quality.twins import check_distinct
from narrowbit._text_file import read_text


def compare(
    reference: Any, candidate: Any, given: Mapping[str, Any], spell: Spelling, progress: Progress
) -> Case:
    """A suite's `limit` among the options stands for the kind's own limit."""
    options = checked_options({key: given[key] for key in given if key != "limit"}, spell)
    check_candidate(candidate is not None, options, spell)
    kind = kind_of("reference", reference)
    if candidate is not None and (other := kind_of("candidate", candidate)) != kind:
        raise ValueError(f"the gate compares two of a kind, not {kind} with {other}")
    check_kind([kind], options, spell)
    check_distinct(reference, candidate)
    if "plan" in options:
        options["scheme"] = as_plan(options.pop("plan"))
    if "limit" in given:
        options["max_kl" if kind == "language models" else "max_lpips"] = given["limit"]
    if kind == "language models":
        options.pop("task", None)
        with quiet_transformers():
            return gate_language(reference, candidate, progress=progress, **options)
    options["limit"] = options.pop("max_lpips", None)
    if kind == "images or clips":
        return visual.gate_media(reference, candidate, progress=progress, **options)
    if "prompt_file" in options:
        options["prompts"] = options.get("prompts", []) + prompts_in(options.pop("prompt_file"))
    with quiet_diffusers():
        return visual.gate_pipelines(reference, candidate, progress=progress, **options)


def kind_of(role: str, source: Any) -> Kind:
    if isinstance(source, nn.Module):
        return "language models"
    if visual.is_media(source):
        return "images or clips"
    if is_pipeline(source):
        return "pipelines"
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"the {role} is a {type(source).__name__}, but needs to be a model, a pipeline, "
            "an image or a clip, or the path or hub id of one"
        )
    if os.path.isfile(os.path.expanduser(source)):
        raise ValueError(f"{source} is no image or clip; for a model, give its folder")
    stored = source_kind(source)
    if stored == "pipeline":
        return "pipelines"
    if stored == "model":
        raise ValueError(f"{source} is one part of a pipeline; give the whole pipeline")
    Source(source).config_file()  # which says why it is no model either
    return "language models"


def prompts_in(path: str | os.PathLike[str]) -> list[str]:
    return prompt_lines(os.fspath(path), read_text(path))
