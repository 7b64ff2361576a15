"""Turns a quantized model into the block and the tensors that `save_pretrained` writes."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import dot_natural_key
from transformers.integrations.accelerate import load_offloaded_parameter

from narrowbit._checkpoint import names
from narrowbit._checkpoint.coding import Coding
from narrowbit._checkpoint.coding.steps import MisfitError
from narrowbit._checkpoint.description import Layout
from narrowbit._checkpoint.experts import state_as_stored
from narrowbit._checkpoint.formats import Writer, choose_writer
from narrowbit._checkpoint.layout import describe, quantized_layers
from narrowbit._checkpoint.origin import Origin


def block_of(model: PreTrainedModel, format: str | None, origin: Origin | None) -> dict[str, Any]:
    """The block that saving would write now, as far as that is known without reading a tensor."""
    layout = describe(model)
    if origin and format in (None, origin.method) and origin.describes(layout):
        return copy.deepcopy(origin.block)
    return _writer(layout, format, origin).write(layout)


def files_of(
    model: PreTrainedModel, format: str | None, origin: Origin | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The checkpoint is spelled as its origin was, while that can hold the model exactly."""
    layout = describe(model)
    if origin and format in (None, origin.method) and origin.describes(layout):
        with contextlib.suppress(MisfitError):
            state = _encoded(model, origin.codings, origin.kept)
            if _can_be_renamed(model, state):
                return copy.deepcopy(origin.block), _in_order(state | origin.idle)
    writer = _writer(layout, format, origin)
    codings = {layer.names[0]: writer.coding(layer, own) for layer, own in layout.quantized.items()}
    state = _encoded(model, codings, {})
    if not _can_be_renamed(model, state):
        # Layers with scales of their own cannot be fused again; keep the model's names.
        model._weight_conversions = []  # type: ignore[assignment]
    return writer.write(describe(model)), _in_order(state)


def _writer(layout: Layout, format: str | None, origin: Origin | None) -> Writer:
    return choose_writer(layout.quantized.values(), format, origin.method if origin else None)


def _encoded(
    model: PreTrainedModel, codings: Mapping[str, Coding], kept: Mapping[str, Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """Offloaded codes that keep their name and layout are left for transformers to fetch."""
    state, dtype = state_as_stored(model), model.dtype
    for path, layer in quantized_layers(model).items():
        coding, codes, tensors = codings[path], layer._storage.codes, {}
        for name in layer.state_dict().keys() - {"bias"}:
            tensors[name] = state.pop(key := f"{path}.{name}")
            if tensors[name].is_meta and (name != codes or coding.moves(codes)):
                tensors[name] = load_offloaded_parameter(model, key).cpu()
        for name, tensor in coding.to_files(layer, tensors, kept.get(path, {}), dtype).items():
            # Repacked codes are a second copy, for which a GPU may have no room.
            state[f"{path}.{name}"] = tensor.cpu() if coding.moves(codes) else tensor
    return state


def _can_be_renamed(model: PreTrainedModel, state: Mapping[str, Tensor]) -> bool:
    layers = quantized_layers(model)
    keys = [key for key in state if names.layer_path(key) in layers]
    return names.saved_paths(model, keys) is not None


def _in_order(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Shards are cut in this order, which otherwise depends on how the model came to be."""
    return {key: state[key] for key in sorted(state, key=dot_natural_key)}
