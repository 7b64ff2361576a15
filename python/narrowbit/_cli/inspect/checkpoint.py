"""The work of `narrowbit inspect`."""

import json

import torch

from narrowbit._checkpoint import models
from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.inspection import Findings, examine
from narrowbit._cli.inspect.wording import faults, overview, paragraphs, to_dict
from narrowbit._device import choose_device
from narrowbit._diffusion import quiet_diffusers, source_kind


def inspect_checkpoint(model_name: str, device_name: str | None, as_json: bool) -> None:
    device = choose_device(device_name)
    kind = source_kind(model_name)
    with models.quiet_transformers() if kind is None else quiet_diffusers():
        if kind == "pipeline":
            from narrowbit._cli.inspect.pipeline import inspect_pipeline

            problems = inspect_pipeline(model_name, device, as_json)
        elif kind == "model":
            from narrowbit._diffusion.checkpoint.inspection import examine_model

            problems = _show(examine_model(Source(model_name), device), device, as_json)
        else:
            problems = _show(examine(Source(model_name), device), device, as_json)
    if problems:
        more = f" (and {len(problems) - 1} more)" if problems[1:] else ""
        raise ValueError(f"{model_name} would not load: {problems[0]}{more}")


def _show(findings: Findings, device: torch.device, as_json: bool) -> list[str]:
    """Returns the problems."""
    if as_json:
        print(json.dumps(to_dict(findings, str(device)), indent=2))
    else:
        print(*overview(findings), *paragraphs(findings, str(device)), *faults(findings), sep="\n")
    return findings.problems
