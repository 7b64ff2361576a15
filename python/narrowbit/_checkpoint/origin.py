"""Remembers how a loaded checkpoint was spelled, so that saving writes the same again."""

import json
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from narrowbit._checkpoint import bitsandbytes
from narrowbit._checkpoint.coding import Coding
from narrowbit._checkpoint.contents import Contents
from narrowbit._checkpoint.description import Layout
from narrowbit._checkpoint.formats import read_block


@dataclass(frozen=True)
class Origin:
    """Holds only small tensors, on the CPU."""

    block: dict[str, Any]
    is_reusable: bool
    codings: dict[str, Coding]  # by the layer's path in the model
    stored_paths: dict[str, str]
    kept: dict[str, dict[str, Tensor]]  # each layer's parts that are marked so
    idle: dict[str, Tensor]  # those that the model has no use for

    @property
    def method(self) -> str:
        return str(self.block["quant_method"])

    def describes(self, layout: Layout) -> bool:
        """Whether the same layers are quantized, in the same way and under the same names."""
        now = {layer.names[0]: (layer.names[-1], own) for layer, own in layout.quantized.items()}
        then = {path: (self.stored_paths[path], own.scheme) for path, own in self.codings.items()}
        return self.is_reusable and now == then


def origin_of(model: object) -> Origin | None:
    return getattr(getattr(model, "hf_quantizer", None), "origin", None)


def remember(contents: Contents) -> Origin:
    block = json.loads(json.dumps(contents.block, sort_keys=True))  # as transformers will save it
    return Origin(
        block,
        # bitsandbytes' block names a storage dtype, which the layer does not keep.
        block["quant_method"] != bitsandbytes.METHOD and _means_the_same(block, contents),
        {layer.names[0]: coding for layer, coding in contents.codings.items()},
        {layer.names[0]: layer.names[-1] for layer in contents.codings},
        {
            layer.names[0]: {
                part.name: layer.tensors[part.name].read().clone()
                for part in coding.parts
                if part.kept
            }
            for layer, coding in contents.codings.items()
        },
        {key: tensor.read().clone() for key, tensor in (contents.idle | contents.zeros).items()},
    )


def _means_the_same(sorted_block: dict[str, Any], contents: Contents) -> bool:
    """Of several patterns that match a layer, the first or the last in the file may win."""
    if json.dumps(sorted_block) == json.dumps(contents.block):
        return True
    coding_of = read_block(sorted_block, "config.json").coding_of
    try:
        return all(coding_of(layer) == contents.codings.get(layer) for layer in contents.layers)
    except ValueError:
        return False
