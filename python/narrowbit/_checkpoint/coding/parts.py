"""A layer's tensors as the files hold them, and their translation to and from `QuantizedLinear`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from narrowbit._checkpoint.coding.steps import MisfitError, Siblings, Step, simplified
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.files import DTYPES, FLOATS, StoredTensor, stored_dtypes
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._nn import QuantizedLinear, Scheme


@dataclass(frozen=True)
class Part:
    """One stored tensor. Its steps lead to the layer's parameter `target`."""

    name: str  # below the layer's path
    dtypes: tuple[str, ...]  # that it may have
    shape: tuple[int, ...]
    steps: tuple[Step, ...] = ()
    target: str | None = None
    stored_as: str | None = None  # the dtype that it was found in
    kept: bool = False  # for a small one that cannot be had back from the layer, bit for bit

    def then(self, *steps: Step) -> "Part":
        return replace(self, steps=simplified((*self.steps, *steps)))

    def into(self, target: str) -> "Part":
        return replace(self, target=target)

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        for step in self.steps:
            tensor = step.decode(tensor, siblings)
        return tensor

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        for step in reversed(self.steps):
            tensor = step.encode(tensor, siblings)
        tensor = tensor.reshape(self.shape).contiguous()
        if self.dtypes != FLOATS:
            dtype = DTYPES[self.stored_as or self.dtypes[0]]
            return tensor.view(dtype) if dtype == torch.float8_e8m0fnu else tensor.to(dtype)
        narrowed = tensor.to(DTYPES.get(self.stored_as or "", tensor.dtype))
        return narrowed if torch.equal(narrowed.to(tensor.dtype), tensor) else tensor


def find_part(
    layer: Layer, names: str | Sequence[str], dtypes: tuple[str, ...], *shapes: tuple[int, ...]
) -> Part:
    """Takes the name and the shape that the files use, or else the first of each."""
    names = [names] if isinstance(names, str) else names
    name = next((name for name in names if name in layer.tensors), names[0])
    if (stored := layer.tensors.get(name)) is None:
        return Part(name, dtypes, shapes[0])
    shape = stored.shape if stored.shape in shapes else shapes[0]
    return Part(name, dtypes, shape, stored_as=stored.dtype)


@dataclass(frozen=True)
class Coding:
    """How the files hold one layer. A bias, and any tensor without a part, is left as it is."""

    scheme: Scheme
    parts: tuple[Part, ...] = ()

    def check_headers(self, layer: Layer, where: object) -> None:
        """`where` names the files, for a layer that is in none of them."""
        file = next((tensor.file for tensor in layer.tensors.values()), where)
        for part in self.parts:
            if (stored := layer.tensors.get(part.name)) is None:
                raise CheckpointError(
                    f"{file}: tensor {layer.names[-1]}.{part.name} is missing; "
                    f"config.json makes that layer {self.scheme.name}"
                )
            stored.check_header(part.dtypes, part.shape)
        for name in sorted(layer.tensors.keys() - {part.name for part in self.parts}):
            if name in (part.target for part in self.parts):
                raise layer.tensors[name].stray()

    def to_layer(self, layer: Layer, wanted: Mapping[str, Tensor]) -> dict[str, StoredTensor]:
        """Says where each of `wanted`, an empty layer's tensors, comes from. Reads nothing."""
        tensors = dict(layer.tensors)
        for part in self.parts:
            del tensors[part.name]
        for part in self.parts:
            if part.target is None:
                continue
            stored, own = layer.tensors[part.name], wanted[part.target]
            # Only the 8-bit operations take a scale in any shape of the right size.
            if part.steps or (self.scheme.packing and stored.shape != own.shape):
                dtype = stored_dtypes(own.dtype)[0]
                if part.dtypes == FLOATS:  # a kept part is computed with, and not just moved
                    dtype = "F32" if part.kept else stored.dtype
                decode = partial(self._decoded, layer, part, own.shape, DTYPES[dtype])
                stored = replace(stored, dtype=dtype, shape=tuple(own.shape), decode=decode)
            tensors[part.target] = stored
        return tensors

    def check_implied(self, layer: Layer) -> None:
        """Reads the tensors that the layer does not hold."""
        for part in self.parts:
            if part.target is None:
                self._read(layer, part, layer.tensors[part.name].read())

    def to_files(
        self,
        layer: QuantizedLinear,
        tensors: Mapping[str, Tensor],
        kept: Mapping[str, Tensor],
        dtype: torch.dtype,
    ) -> dict[str, Tensor]:
        """Raises `MisfitError` if these parts cannot hold the layer's `tensors` exactly.

        `kept` has the parts that are marked so, and `dtype` is the model's.
        """
        known = {**kept, **tensors}.__getitem__
        stored = {}
        for part in self.parts:
            own = tensors[part.target] if part.target else torch.empty(0, device="cpu")
            if part.name in kept:
                stored[part.name] = kept[part.name]
            else:
                stored[part.name] = own if own.is_meta else part.encode(own, known)
            # Steps only move the codes about, so those need no second look.
            if part.steps and part.target not in (None, layer._storage.codes):
                again = part.decode(stored[part.name], known).to(own).reshape(own.shape)
                if not torch.equal(again, own):
                    raise MisfitError(f"{part.name} cannot hold the layer's {part.target}")
        return stored

    def moves(self, target: str) -> bool:
        """Whether a parameter of the layer has another name or layout in the files."""
        return any(p.target == target and (p.steps or p.name != target) for p in self.parts)

    def _decoded(
        self, layer: Layer, part: Part, shape: torch.Size, dtype: torch.dtype, tensor: Tensor
    ) -> Tensor:
        return self._read(layer, part, tensor).to(dtype).reshape(shape).contiguous()

    def _read(self, layer: Layer, part: Part, tensor: Tensor) -> Tensor:
        def sibling(name: str) -> Tensor:
            other = next(p for p in self.parts if name == (p.target or p.name))
            return self._read(layer, other, layer.tensors[other.name].read())

        try:
            return part.decode(tensor, sibling)
        except MisfitError as error:
            raise layer.tensors[part.name].error(str(error)) from None
