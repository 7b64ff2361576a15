"""Relates a tensor's name in the files to its name in the model.

transformers renames many architectures' tensors as it loads and saves them, and splits or stacks
some. Its own rules are replayed here, on names alone.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from narrowbit._checkpoint.description import SCALE_NAMES
from narrowbit._checkpoint.files import StoredTensor


@dataclass
class Placement:
    """Where loading will put each stored tensor."""

    direct: dict[str, StoredTensor] = field(default_factory=dict)  # by name in the model
    reshaped: list[StoredTensor] = field(default_factory=list)  # split or stacked on the way
    unused: dict[str, StoredTensor] = field(default_factory=dict)  # by name after renaming


def place(model: PreTrainedModel, stored: dict[str, StoredTensor]) -> Placement:
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    wanted, prefix = model.state_dict(), model.base_model_prefix
    placement = Placement()
    for name in sorted(stored, key=dot_natural_key):
        key, converter = rename_source_key(name, renamings, converters, prefix, wanted)
        if key not in wanted and name in wanted:
            key, converter = name, None
        if key not in wanted:
            placement.unused[key] = stored[name]
        elif converter is not None:
            placement.reshaped.append(stored[name])
        elif key in placement.direct:
            raise stored[name].error(f"and tensor {placement.direct[key].name} both load as {key}")
        else:
            placement.direct[key] = stored[name]
    return placement


def saved_paths(model: PreTrainedModel, paths: Iterable[str]) -> dict[str, str] | None:
    """Maps layers' paths to those that `save_pretrained` writes.

    Returns None if it would fuse one of the layers with another, or part it from its scales.
    """
    probes = {
        f"{path}.{name}": torch.empty(1, 1, device="meta")
        for path in paths
        for name in ("weight", *SCALE_NAMES)
    }
    try:
        saved = {id(probe): key for key, probe in revert_weight_conversion(model, probes).items()}
    except (RuntimeError, ValueError):  # a conversion tried to reshape a probe
        return None
    result: dict[str, str] = {}
    for key, probe in probes.items():
        path, _, name = key.rpartition(".")
        saved_path, _, saved_name = saved.get(id(probe), "").rpartition(".")
        if saved_name != name or result.setdefault(path, saved_path) != saved_path:
            return None
    return result
