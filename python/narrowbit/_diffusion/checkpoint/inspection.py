"""Runs the checks of `load` on each component, with models that hold no data."""

import os
from dataclasses import dataclass, field

import torch

from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.inspection import Findings, examine
from narrowbit._checkpoint.inspection.layers import describe_layers
from narrowbit._checkpoint.problems import about, collecting
from narrowbit._checkpoint.validation import check_finite, check_values
from narrowbit._diffusion.checkpoint.stored_model import StoredModel, unused_tensors
from narrowbit._diffusion.checkpoint.stored_pipeline import StoredPipeline
from narrowbit.ops._arguments import dtype_name


@dataclass
class PipelineFindings:
    architecture: str
    components: dict[str, Findings] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # other than its components'


def examine_pipeline(source: str | os.PathLike[str], device: torch.device) -> PipelineFindings:
    stored = StoredPipeline(source)
    findings = PipelineFindings(stored.kind.__name__)
    with collecting() as found:
        with about("other components"):
            stored.check_other_components()
        for name, component in stored.models.items():
            with about(name):
                findings.components[name] = (
                    examine_model(component.source, device)
                    if component.is_diffusers_model
                    else examine(component.source, device, **component.transformers_options())
                )
    findings.problems = [*found.values()]
    return findings


def examine_model(source: Source, device: torch.device) -> Findings:
    findings = Findings()
    with collecting() as found, about("model"):
        stored = StoredModel(source)
        findings.format = stored.block["quant_method"] if stored.block else "float"
        findings.files = len(stored.files)
        findings.stored_bytes = sum(file.stat().st_size for file in stored.files)
        if not found:  # that a broken shard's tensors are missing is no news
            _examine_tensors(stored, findings, device)
    findings.problems = [*found.values()]
    return findings


def _examine_tensors(stored: StoredModel, findings: Findings, device: torch.device) -> None:
    model = stored.empty(stored.dtype)
    findings.architecture, findings.dtype = type(model).__name__, dtype_name(stored.dtype)
    findings.weights = sum(parameter.numel() for parameter in model.parameters())
    contents = stored.survey(model)
    findings.layers = describe_layers(model, contents.layers, device)
    findings.warnings += [f"narrowbit does not apply the {what}" for what in contents.unapplied]
    findings.warnings += [
        f"{findings.architecture} does not use tensor {key}"
        for key in unused_tensors(model, contents)
    ]
    if stored.block is not None:
        check_values(model, contents)
        return
    with collecting() as found:  # a float model loads with such weights
        for key, _ in model.named_parameters():
            if tensor := contents.placement.direct.get(key):
                with about(key):
                    check_finite(tensor)
    findings.warnings += found.values()
