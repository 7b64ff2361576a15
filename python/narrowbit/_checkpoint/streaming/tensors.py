"""Reads, quantizes and hands on each tensor in turn, for a model of any library."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.core_model_loading import dot_natural_key

from narrowbit._checkpoint.files import StoredTensor
from narrowbit._checkpoint.formats import choose_writer
from narrowbit._checkpoint.layout import describe
from narrowbit._checkpoint.names import layer_path
from narrowbit._checkpoint.on_load import read_finite, read_quantized
from narrowbit._nn import QuantizedLinear

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class StreamOptions:
    format: str | None
    device: torch.device
    progress: Callable[[int, int], None]  # of weights done, and of all


def converted_tensors(
    model: Any,
    options: StreamOptions,
    *,
    sources: Mapping[str, StoredTensor],
    dtypes: Mapping[str, torch.dtype],
    float_layers: Mapping[str, nn.Module],
    rename: Callable[[Tensors], Tensors] = lambda tensors: tensors,
) -> Iterator[tuple[str, Tensor]]:
    """`model` is quantized on the meta device, where its layers replaced `float_layers`.

    `dtypes` names what is saved beside those layers' codes and scales.
    """
    layout = describe(model)
    writer = choose_writer(layout.quantized.values(), options.format)
    layers = {f"{layer.names[0]}.weight": layer for layer in layout.quantized}
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def as_float(key: str) -> Tensors:
        if key in parameters:
            return {key: read_finite(sources[key], dtypes[key])}
        return {key: sources[key].read().to(dtypes[key])}  # a buffer may be a mask of infinities

    def quantized(key: str) -> Tensors:
        path = layers[key].names[0]
        empty = cast(QuantizedLinear, model.get_submodule(path))
        tensors = read_quantized(sources[key], float_layers[path], empty.scheme, options.device)
        stored = writer.coding(layers[key], empty.scheme).to_files(empty, tensors, {}, layout.dtype)
        return {f"{path}.{name}": tensor for name, tensor in stored.items()}

    floats = (k for k in dtypes if k.endswith(".bias") or f"{layer_path(k)}.weight" not in layers)
    sizes = {key: math.prod(sources[key].shape) for key in (*layers, *floats)}
    done, total = 0, sum(sizes.values())
    for key in sorted(sizes, key=dot_natural_key):
        options.progress(done, total)
        yield from rename(quantized(key) if key in layers else as_float(key)).items()
        done += sizes[key]
    options.progress(done, total)
