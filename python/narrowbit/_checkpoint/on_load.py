"""Quantizes a float checkpoint while transformers reads it."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from narrowbit._checkpoint import experts, names
from narrowbit._checkpoint.configs import NarrowbitConfig
from narrowbit._checkpoint.conversions import Conversions
from narrowbit._checkpoint.files import StoredTensor, read_headers
from narrowbit._checkpoint.placeholders import is_tied, put_placeholder
from narrowbit._checkpoint.validation import (
    check_complete,
    check_float_headers,
    check_float_tensors,
)
from narrowbit._nn import QuantizedLinear, Scheme, get_scheme
from narrowbit._nn.float_layers import is_finite, weight_of
from narrowbit._selection.layers import EXPECTED_REASONS, TIED, Selection, select_layers
from narrowbit._selection.listing import abridged, by_reason

_log = logging.getLogger("narrowbit")


def prepare(model: PreTrainedModel, config: NarrowbitConfig, files: Sequence[str]) -> Conversions:
    """Gives an empty model its quantized layers, and returns the rules that fill them."""
    stored, scheme = read_headers(files), get_scheme(config.scheme)
    check_float_tensors(stored.values())
    selection = select_layers(model, scheme, config.skip, is_loaded=False)
    _select_experts_layers(model, selection, stored)
    placement = names.place(model, stored)
    check_complete(model, placement, files)
    check_float_headers(model, placement)

    conversions, reasons = Conversions(placement.renamed), selection.kept_float
    for path, layer in selection.layers.items():
        source = placement.direct.get(f"{path}.weight")
        if is_tied(model, path) or len(selection.aliases[path]) > 1:
            reasons[path] = TIED
        elif source is None:
            reasons[path] = "its weight is not stored as one tensor of its own"
        else:
            maker = partial(read_quantized, source, layer, scheme)
            put_placeholder(model, path, scheme)
            conversions.make([source], f"{path}.weight_scale", maker)

    lines = {why: f"{abridged(paths)} ({why})" for why, paths in by_reason(reasons).items()}
    if selection.layers.keys() <= reasons.keys():
        raise ValueError(
            f"NarrowbitConfig: {type(model).__name__} needs a layer to quantize, "
            f"but all of them stay float: {'; '.join(lines.values())}"
        )
    for why, line in lines.items():
        _log.log(
            logging.INFO if why in EXPECTED_REASONS else logging.WARNING, "Kept float: %s", line
        )
    return conversions


def _select_experts_layers(
    model: PreTrainedModel, selection: Selection, stored: Mapping[str, StoredTensor]
) -> None:
    held = experts.held_by_expert(model, stored)
    for path in selection.experts:
        if path not in held:
            selection.kept_float[path] = "its experts are not stored one by one"
            continue
        for name, layer in experts.separate(model, path, held[path]).named_modules(prefix=path):
            if isinstance(layer, torch.nn.Linear):
                selection.layers[name], selection.aliases[name] = layer, [name]


def read_finite(source: StoredTensor, dtype: torch.dtype, device: Any = "cpu") -> Tensor:
    weight = source.read(device).to(dtype)
    if weight.is_floating_point() and not is_finite(weight):
        raise source.error(f"holds NaN or infinity in {dtype}")
    return weight


def read_quantized(
    source: StoredTensor, layer: torch.nn.Module, scheme: Scheme, device: Any
) -> dict[str, Tensor]:
    """`layer` is the empty float layer whose weight `source` is."""
    weight = read_finite(source, weight_of(layer).dtype, device)
    weight = weight if isinstance(layer, torch.nn.Linear) else weight.T.contiguous()
    return dict(QuantizedLinear._from_tensors(weight, None, scheme, None).state_dict())
