"""Has transformers load the tensors that are not stored as the model holds them.

Its own rules are regexes, which it tries one by one on each name. Ours look the name up.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
)
from transformers.integrations.accelerate import get_device

from narrowbit._checkpoint.contents import Contents
from narrowbit._checkpoint.experts import stackable_layers
from narrowbit._checkpoint.files import StoredTensor
from narrowbit._checkpoint.layout import quantized_layers
from narrowbit._heap import release_freed_memory
from narrowbit._nn import QuantizedLinear

# From a device to some of a layer's tensors, by their names within the layer.
Maker = Callable[[Any], dict[str, Tensor]]

_PATTERN = "matched_by_narrowbit"  # rules need a pattern, though ours do not use it
_DROPPED = ".read_by_narrowbit"


class Conversions:
    def __init__(self, renamed: Mapping[str, str]) -> None:
        """`renamed` says what the model's own rules make of each stored name."""
        self.device_map: Any = None
        self._renamed = renamed
        self._renaming, self._converter = _Renaming(), _Converter(self._make)
        self._makers: dict[str, Maker] = {}

    def rename(self, tensor: StoredTensor, key: str) -> None:
        self._renaming.keys[self._renamed[tensor.name]] = key

    def drop(self, model: PreTrainedModel, tensors: Iterable[StoredTensor]) -> None:
        """For those that have been read, and have no place in the model."""
        for tensor in tensors:
            self.rename(tensor, tensor.name + _DROPPED)
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, rf"\{_DROPPED}$"}

    def make(self, sources: Iterable[StoredTensor], key: str, maker: Maker) -> None:
        """Runs `maker` in place of loading the sources. `key` is one of the tensors it makes."""
        self._makers[key] = maker
        for tensor in sources:
            self._converter.keys[self._renamed[tensor.name]] = key

    def rules(self) -> list[WeightTransform]:
        return [self._renaming, self._converter]

    def _make(self, key: str) -> dict[str, Tensor]:
        device = get_device(self.device_map, key, valid_torch_device=True)
        path = key.rpartition(".")[0]
        made = self._makers.pop(key)(device)  # it refers to a layer that stacking may let go of
        release_freed_memory()
        return {f"{path}.{name}": tensor for name, tensor in made.items()}


def for_checkpoint(model: PreTrainedModel, contents: Contents) -> Conversions:
    conversions = Conversions(contents.placement.renamed)
    direct, modules = contents.placement.direct, quantized_layers(model)
    dropped = [*contents.idle.values(), *contents.zeros.values()]
    stackable = set(stackable_layers(model))
    for layer in contents.codings:
        path, empty = layer.names[0], modules[layer.names[0]]
        wanted = empty.state_dict()
        own = {name: direct[key] for name in wanted if (key := f"{path}.{name}") in direct}
        # transformers would keep the pages of these mapped beside their stack.
        is_stacked = path in stackable
        made = [name for name, tensor in own.items() if tensor.decode or is_stacked]
        if len(own) < len(wanted) and not made:
            made = ["weight_scale"]  # something must set the making of the others off
        for name in own.keys() - made:
            conversions.rename(own[name], f"{path}.{name}")
        if made:
            maker = partial(_decoded, empty, wanted, own, made, copy=True)
            conversions.make((own[name] for name in made), f"{path}.{made[0]}", maker)
        taken = {tensor.name for tensor in own.values()}
        dropped += [tensor for tensor in layer.tensors.values() if tensor.name not in taken]
    conversions.drop(model, dropped)
    return conversions


def read_layer(empty: QuantizedLinear, own: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    """The whole state of a layer, on the CPU. What needs no decoding is only mapped."""
    return _decoded(empty, empty.state_dict(), own, list(own), "cpu", copy=False)


def _decoded(
    empty: QuantizedLinear,
    wanted: Mapping[str, Tensor],
    own: Mapping[str, StoredTensor],
    names: list[str],
    device: Any,
    *,
    copy: bool,
) -> dict[str, Tensor]:
    """Without `copy` a tensor may keep its mapping, of which a process can have only so many."""
    storage = empty._storage
    made = {name: own[name].read(device).to(wanted[name].dtype, copy=copy) for name in names}
    made |= {name: tensor for name, tensor in storage.constants(device).items() if name not in own}
    if storage.derived(wanted[storage.codes]):
        codes = made[storage.codes] if storage.codes in made else own[storage.codes].read(device)
        made |= storage.derived(codes)
    return made


class _Renaming(WeightRenaming):
    def __init__(self) -> None:
        super().__init__(_PATTERN, _PATTERN)
        self.keys: dict[str, str] = {}

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.keys.get(source_key, source_key), None


class _Converter(WeightConverter):
    """Reads the files itself, a layer at a time, and lets go of what it has read.

    transformers keeps every page that it touches mapped until all is loaded. It also turns an
    operation's error into one that names no cause.
    """

    def __init__(self, make: Callable[[str], dict[str, Tensor]]) -> None:
        super().__init__(_PATTERN, _PATTERN, [_Untouched()], force_cpu=True)
        self.keys: dict[str, str] = {}
        self._make = make

    def __deepcopy__(self, memo: object) -> "_Converter":
        return self  # a converter is copied for each tensor that it matches

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        key = self.keys.get(source_key)
        return (source_key, None) if key is None else (key, self.source_patterns[0])

    def add_tensor(self, *arguments: Any, **options: Any) -> None:
        pass

    def convert(self, layer_name: str, *arguments: Any, **options: Any) -> dict[str, Tensor]:
        return self._make(layer_name)


class _Untouched(ConversionOps):
    hf_quantizer = True  # the mark of an operation whose inputs transformers must not cast

    def convert(self, input_dict: Any, *arguments: Any, **options: Any) -> Any:
        return input_dict
