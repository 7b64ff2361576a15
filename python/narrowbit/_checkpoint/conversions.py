"""Has transformers load the tensors that a format names or lays out in its own way."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
)

from narrowbit._checkpoint.files import StoredTensor


class Conversions:
    """Rules go by the ends of names, as transformers tries each rule on each tensor."""

    def __init__(self) -> None:
        self._renamed: dict[str, str] = {}
        self._decoded: dict[str, StoredTensor] = {}  # by name in the model
        self._dropped: set[str] = set()

    def add(
        self, path: str, before: Mapping[str, StoredTensor], after: Mapping[str, StoredTensor]
    ) -> None:
        """Notes what a format's `to_layer` did to the tensors of the layer at `path`."""
        stored_names = {tensor.name: name for name, tensor in before.items()}
        for name, tensor in after.items():
            if (stored_name := stored_names.pop(tensor.name)) != name:
                self._renamed[stored_name] = name
            if tensor.decode is not None:
                self._decoded[f"{path}.{name}"] = tensor
        self._dropped.update(stored_names.values())

    def rules(self) -> list[WeightTransform]:
        decoded = sorted({key.rpartition(".")[2] for key in self._decoded})
        decode: list[ConversionOps] = [_Decode(self._decoded)]
        return [
            *(WeightRenaming(_ending(old), f".{new}") for old, new in self._renamed.items()),
            *(WeightConverter(_ending(name), f".{name}", decode) for name in decoded),
        ]

    def dropped_patterns(self) -> set[str]:
        """Matches the tensors that have been read, and have no place in the model."""
        return set(map(_ending, self._dropped))


class _Decode(ConversionOps):
    """Reads the tensor anew, as transformers may have cast it to its parameter's dtype."""

    def __init__(self, tensors: dict[str, StoredTensor]) -> None:
        self._tensors = tensors

    def __deepcopy__(self, memo: object) -> "_Decode":
        return self  # a converter is copied for each tensor that it matches

    def convert(  # type: ignore[override]
        self, input_dict: dict[str, list[Tensor]], full_layer_name: str, **options: Any
    ) -> dict[str, Tensor]:
        ((loaded,),) = input_dict.values()
        stored = self._tensors.get(full_layer_name)
        return {full_layer_name: stored.read().to(loaded.device) if stored else loaded}


def _ending(name: str) -> str:
    return rf"\.{re.escape(name)}$"
