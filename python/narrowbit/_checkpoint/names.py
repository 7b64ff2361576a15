"""Relates a tensor's name in the files to its name in the model.

transformers renames many architectures' tensors as it loads and saves them, and splits or stacks
some. Its own rules are replayed here, on names alone.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
import transformers
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from narrowbit._checkpoint import experts
from narrowbit._checkpoint.files import StoredTensor

# What follows a layer's path in a tensor's name. Some of bitsandbytes' and Quark's hold dots.
_OWN_NAME = re.compile(r"(^|\.)((weight|(weight|input|output|bias)_quantizer)\..*|[^.]*)$")


@dataclass
class Placement:
    """Where loading will put each stored tensor."""

    direct: dict[str, StoredTensor] = field(default_factory=dict)  # by name in the model
    reshaped: list[StoredTensor] = field(default_factory=list)  # split or stacked on the way
    reshaped_into: set[str] = field(default_factory=set)  # what those become
    unused: dict[str, StoredTensor] = field(default_factory=dict)  # by name after renaming
    renamed: dict[str, str] = field(default_factory=dict)  # what the renamings make of each name


def place(model: PreTrainedModel, stored: Mapping[str, StoredTensor]) -> Placement:
    rules = experts.sparing(experts.separate_paths(model), _rules(model))
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    wanted, prefix = model.state_dict(), getattr(model, "base_model_prefix", None)
    placement = Placement(renamed=renamed(model, stored))
    for name in sorted(stored, key=dot_natural_key):
        key, converter = rename_source_key(placement.renamed[name], [], converters, prefix, wanted)
        if key not in wanted and name in wanted:
            key, converter = name, None
        if key not in wanted:
            placement.unused[key] = stored[name]
        elif converter is not None:
            placement.reshaped.append(stored[name])
            targets = next(c.target_patterns for c in converters if converter in c.source_patterns)
            placement.reshaped_into.update(key.replace(targets[0], other) for other in targets)
        elif key in placement.direct:
            raise stored[name].error(f"and tensor {placement.direct[key].name} both load as {key}")
        else:
            placement.direct[key] = stored[name]
    return placement


def renamed(model: object, stored: Iterable[str]) -> dict[str, str]:
    renamings = [rule for rule in _rules(model) if isinstance(rule, WeightRenaming)]
    return {name: rename_source_key(name, renamings, [])[0] for name in stored}


def _rules(model: object) -> list[WeightTransform]:
    return get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else []


def required_keys(model: PreTrainedModel) -> set[str]:
    """All but those of a task head that the checkpoint's class may not have had."""
    keys, named = set(model.state_dict()), getattr(model.config, "architectures", None) or ()
    if type(model).__name__ in named or not isinstance(model, PreTrainedModel):
        return keys
    # If no class is named, nothing says that the checkpoint was made without a language head.
    is_another_class = any(hasattr(transformers, name) for name in named)
    parts = [model.base_model, None if is_another_class else model.get_output_embeddings()]
    paths = tuple(
        f"{path}." if path else "" for path, module in model.named_modules() if module in parts
    )
    return {key for key in keys if key.startswith(paths) and "pooler" not in key.split(".")}


def layer_path(key: str) -> str:
    return _OWN_NAME.sub("", key, count=1)


def stored_layers(
    model: PreTrainedModel, stored: Mapping[str, StoredTensor]
) -> dict[str, tuple[str, dict[str, StoredTensor]]]:
    """Maps the paths of a float model's layers to their paths and their tensors in the files."""
    by_path: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        if path := layer_path(name):
            by_path[path][name.removeprefix(f"{path}.")] = tensor
    # Whatever the files call a layer's codes, the layer is where a `weight` would go.
    probes = {
        f"{path}.weight": replace(next(iter(tensors.values())), name=f"{path}.weight")
        for path, tensors in by_path.items()
    }
    paths = {
        key.removesuffix(".weight"): probe.name.removesuffix(".weight")
        for key, probe in place(model, probes).direct.items()
    }
    return {path: (stored_path, by_path[stored_path]) for path, stored_path in paths.items()}


def saved_paths(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, str] | None:
    """Maps the paths of these tensors' layers to those that `save_pretrained` writes.

    Returns None if it would fuse one of the layers with another, or part it from its scales.
    """
    # diffusers renames nothing. Even without a rule, transformers would compile a regex a tensor.
    if not isinstance(model, PreTrainedModel) or getattr(model, "_weight_conversions", None) == []:
        return {path: path for path in map(layer_path, keys)}
    probes = {key: torch.empty(1, 1, device="meta") for key in keys}
    try:
        saved = {id(probe): key for key, probe in revert_weight_conversion(model, probes).items()}
    except (RuntimeError, ValueError):  # a conversion tried to reshape a probe
        return None
    result: dict[str, str] = {}
    for key, probe in probes.items():
        saved_key = saved.get(id(probe), "")
        path, saved_path = layer_path(key), layer_path(saved_key)
        keeps_name = saved_key.removeprefix(saved_path) == key.removeprefix(path)
        if not keeps_name or result.setdefault(path, saved_path) != saved_path:
            return None
    return result
