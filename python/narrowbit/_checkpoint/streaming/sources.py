"""Finds the stored tensor behind each tensor of a model that was loaded onto the meta device."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from transformers import PreTrainedModel

from narrowbit._checkpoint.experts import held_by_expert
from narrowbit._checkpoint.files import StoredTensor
from narrowbit._checkpoint.names import Placement
from narrowbit._nn.float_experts import projections_of


def find_sources(model: PreTrainedModel, placement: Placement) -> dict[str, StoredTensor]:
    """Covers both names of a tied tensor, whichever of them the files use."""
    _tie_duplicates(model, placement)
    state = model.state_dict(keep_vars=True)
    stored = {id(state[key]): tensor for key, tensor in placement.direct.items()}
    return {key: stored[id(tensor)] for key, tensor in state.items() if id(tensor) in stored}


def find_experts_sources(
    model: PreTrainedModel, paths: Iterable[str], stored: Mapping[str, StoredTensor]
) -> dict[str, dict[str, StoredTensor]]:
    """For those of the experts at `paths` that are stored as the layers which they will become."""
    held, sources = held_by_expert(model, stored), {}
    projections = projections_of(model) if held else ()
    for path in held.keys() & paths:
        count = len(next(model.get_submodule(path).parameters()))
        names = {f"{expert}.{name}.weight" for expert in range(count) for name in projections}
        if held[path].keys() == names:
            sources[path] = {f"{path}.{name}": tensor for name, tensor in held[path].items()}
    return sources


def _tie_duplicates(model: PreTrainedModel, placement: Placement) -> None:
    """transformers ties two stored tensors only if they are equal, which it cannot see on meta."""
    for target, source in list(model.all_tied_weights_keys.items()):
        if target in placement.direct and source in placement.direct:
            shared = model.get_parameter_or_buffer(source)
            digests = {_digest(placement.direct[key], shared.dtype) for key in (target, source)}
            if len(digests) == 1:
                path, _, name = target.rpartition(".")
                setattr(model.get_submodule(path), name, shared)
            else:
                del model.all_tied_weights_keys[target]


def _digest(stored: StoredTensor, dtype: torch.dtype) -> bytes:
    """So that only one of two embeddings is in memory at a time."""
    values = stored.read().to(dtype).flatten().view(torch.uint8)
    return hashlib.sha256(values.numpy().data).digest()
