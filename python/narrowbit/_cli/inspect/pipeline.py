"""The output of `narrowbit inspect` for a pipeline: each component, then their shares."""

import json
import math
from collections.abc import Iterator

import torch

from narrowbit._checkpoint.inspection import Findings
from narrowbit._cli.inspect import wording
from narrowbit._diffusion.checkpoint.inspection import PipelineFindings, examine_pipeline
from narrowbit._diffusion.report import Share


def inspect_pipeline(name: str, device: torch.device, as_json: bool) -> list[str]:
    """Returns the problems."""
    findings = examine_pipeline(name, device)
    parts = findings.components
    problems = [*findings.problems, *(each for part in parts.values() for each in part.problems)]
    if not as_json:
        print(*_lines(findings, problems, str(device)), sep="\n")
        return problems
    whole = _share(*parts.values())
    content = {
        "version": wording.JSON_VERSION,
        "architecture": findings.architecture,
        "weights": whole.total_weights,
        "quantized_weights": whole.quantized_weights,
        "components": {
            name: wording.to_dict(part, str(device))
            | {"quantized_weights": _share(part).quantized_weights}
            for name, part in parts.items()
        },
        "problems": problems,
    }
    print(json.dumps(content, indent=2))
    return problems


def _share(*parts: Findings) -> Share:
    layers = (layer for part in parts for layer in part.layers.values() if not layer.is_float)
    return Share(sum(math.prod(layer.shape) for layer in layers), sum(p.weights for p in parts))


def _lines(findings: PipelineFindings, problems: list[str], device: str) -> Iterator[str]:
    parts = findings.components
    yield f"Pipeline {findings.architecture}, {_share(*parts.values())}"
    yield from (f"  {name}: {_share(part)}" for name, part in parts.items())
    for name, part in parts.items():
        if part.format != "float":
            yield f"\n[{name}]"
            yield from (*wording.overview(part), *wording.paragraphs(part, device))
    warnings = [f"{name}: {each}" for name, part in parts.items() for each in part.warnings]
    yield from wording.faults(Findings(problems=problems, warnings=warnings))
