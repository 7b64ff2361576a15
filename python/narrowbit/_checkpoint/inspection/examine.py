"""Runs the checks of `load` on a model that holds no data."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedModel

from narrowbit._checkpoint import experts, names, validation
from narrowbit._checkpoint.contents import survey
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.files import (
    Source,
    common_place,
    read_headers,
    read_json_object,
)
from narrowbit._checkpoint.formats import read_block
from narrowbit._checkpoint.inspection.layers import LayerFacts, describe_layers
from narrowbit._checkpoint.loading import check_generation_config, empty_model, read_config
from narrowbit._checkpoint.placeholders import linear_layers
from narrowbit._checkpoint.problems import CheckpointError, about, collecting
from narrowbit._checkpoint.quantizer import take_blocks
from narrowbit.ops._arguments import dtype_name

_INDEX = "model.safetensors.index.json"


@dataclass
class Findings:
    """What a problem kept from being found out stays None, 0 or empty."""

    architecture: str | None = None
    dtype: str | None = None
    format: str | None = None
    files: int = 0
    stored_bytes: int = 0
    weights: int = 0  # every parameter of the float model
    layers: dict[str, LayerFacts] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # for which `load` would raise
    warnings: list[str] = field(default_factory=list)


def examine(source: Source, device: torch.device, **overrides: Any) -> Findings:
    """Reads the headers, and then one tensor at a time to check its values."""
    config_file, findings = source.config_file(), Findings()
    files: list[Path] = []
    model = None
    with collecting() as found:
        with about("files"):
            files = source.weight_files()
        stored = read_headers(files)
        broken_files = set(found)
        findings.files, findings.stored_bytes = len(files), sum(f.stat().st_size for f in files)
        with about("generation config"):
            if generation_file := source.find("generation_config.json"):
                check_generation_config(generation_file)
        with about("model"):
            options = {"trust_remote_code": False, **overrides}
            config, _ = read_config(source.name, config_file, options)
            block = next(iter(take_blocks(config)), None)
            findings.format = _format_name(block, config_file)
            model = empty_model(config, stored, config_file)
            findings.architecture, findings.dtype = type(model).__name__, dtype_name(model.dtype)
            findings.weights = sum(parameter.numel() for parameter in model.parameters())
            if stored:
                findings.layers = describe_layers(
                    model, _check(model, block, files, findings), device
                )
    findings.problems = _without_lost_tensors([*found.values()], source, broken_files, model)
    return findings


def _format_name(block: Any, config_file: Path) -> str:
    if block is None:
        return "float"
    read_block(block, config_file)
    return str(block["quant_method"])


def _check(
    model: PreTrainedModel, block: Any, files: list[Path], findings: Findings
) -> list[Layer]:
    """Gives the model its quantized layers, and returns all the linear ones."""
    if block is None:
        stored = read_headers(files)
        validation.check_float_tensors(stored.values())
        experts.check_float_experts(model, stored)
        placement, layers = names.place(model, stored), [*linear_layers(model, stored)]
        validation.check_float_headers(model, placement)
        findings.warnings += _non_finite(model, placement)
    else:
        contents = survey(model, block, files)
        validation.check_values(model, contents)
        placement, layers = contents.placement, contents.layers
        findings.warnings += [f"narrowbit does not apply the {what}" for what in contents.unapplied]
    validation.check_complete(model, placement, [*map(str, files)])
    with about(experts.SUBJECT):  # whose own check, where there is one, names the tensor
        _check_reshaped(model, placement, common_place(files))
    findings.warnings += [
        f"{type(model).__name__} does not use tensor {key}" for key in _unused(model, placement)
    ]
    return layers


def _non_finite(model: PreTrainedModel, placement: names.Placement) -> list[str]:
    """A float model loads with such weights."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = [tensor for key, tensor in placement.direct.items() if key in parameters]
    with collecting() as found:
        for tensor in (*weights, *placement.reshaped):
            with about(tensor.name):
                validation.check_finite(tensor)
    return [*found.values()]


def _check_reshaped(model: PreTrainedModel, placement: names.Placement, where: Path) -> None:
    """Stacking and splitting keep the number of values."""
    state = model.state_dict()
    made = sorted(placement.reshaped_into & state.keys())
    needed = sum(state[key].numel() for key in made)
    if (held := sum(math.prod(tensor.shape) for tensor in placement.reshaped)) != needed:
        raise CheckpointError(
            f"{where}: the tensors that make up {made[0]} and its like hold {held} values, "
            f"but config.json needs {needed}"
        )


def _unused(model: PreTrainedModel, placement: names.Placement) -> list[str]:
    """Leaves out those that the architecture knows its old checkpoints to have."""
    report: Any = SimpleNamespace(missing_keys=set(), unexpected_keys=set(placement.unused))
    model._adjust_missing_and_unexpected_keys(report)
    return sorted(report.unexpected_keys)


def _without_lost_tensors(
    problems: list[str], source: Source, broken: set[object], model: PreTrainedModel | None
) -> list[str]:
    """That a broken shard's tensors are missing is no news."""
    if not broken or "files" in broken or (index := source.find(_INDEX)) is None:
        return problems
    weight_map = read_json_object(index).get("weight_map", {})
    tensors = [name for name, shard in weight_map.items() if shard in broken]
    lost = set(map(names.layer_path, [*tensors, *names.renamed(model, tensors).values()]))
    matches = (re.search(r"tensor (\S+?),? (which )?is missing", problem) for problem in problems)
    return [
        problem
        for problem, match in zip(problems, matches, strict=True)
        if not (match and names.layer_path(match[1]) in lost)
    ]
