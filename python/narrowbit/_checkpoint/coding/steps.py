"""Reversible steps from a tensor as a file holds it towards the one that the layer holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbit.ops._arguments import ceil_div

# Gives another of the layer's tensors, decoded.
Siblings = Callable[[str], Tensor]


class MisfitError(ValueError):
    """A tensor or a layer is not what a coding takes. Whoever catches this adds its name."""


class Step(ABC):
    """`encode` need not notice what it loses: whoever saves decodes the result again."""

    @abstractmethod
    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor: ...

    @abstractmethod
    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor: ...

    def inverse(self) -> "Step":
        return _Inverse(self)


def simplified(steps: Iterable[Step]) -> tuple[Step, ...]:
    """Drops the steps that undo each other, so that a file in our own layout is not copied."""
    kept: list[Step] = []
    for step in steps:
        if kept and kept[-1] == step.inverse():
            kept.pop()
        else:
            kept.append(step)
    return tuple(kept)


@dataclass(frozen=True)
class _Inverse(Step):
    step: Step

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return self.step.encode(tensor, siblings)

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return self.step.decode(tensor, siblings)

    def inverse(self) -> Step:
        return self.step


@dataclass(frozen=True)
class Transpose(Step):
    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.t()

    encode = decode

    def inverse(self) -> Step:
        return self


@dataclass(frozen=True)
class Reshape(Step):
    source: tuple[int, ...]
    result: tuple[int, ...]

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.reshape(self.result)

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.reshape(self.source)


@dataclass(frozen=True)
class Unpack(Step):
    """From rows of int32 words to `count` unsigned values a row, each in a uint8."""

    bits: int
    count: int
    interleaved: bool = False  # if a word's nibbles hold values 0, 2, 4, 6, 1, 3, 5 and 7

    def words(self) -> int:
        return ceil_div(self.count * self.bits, 32)

    # A field at a time, so that nothing but the result is as large as the values.
    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        if self.bits == 8:  # a word's bytes are its values already
            values = tensor.contiguous().flatten().view(torch.uint8)
            return values.view(*tensor.shape[:-1], -1)[..., : self.count]
        order = self._order()
        values = tensor.new_empty((*tensor.shape, len(order)), dtype=torch.uint8)
        for field, index in enumerate(order):
            values[..., index] = (tensor >> field * self.bits).bitwise_and_(2**self.bits - 1)
        return values.flatten(-2)[..., : self.count]

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        order = self._order()
        if spare := -self.count % len(order):
            tensor = torch.nn.functional.pad(tensor, (0, spare))
        if self.bits == 8:
            return tensor.contiguous().flatten().view(torch.int32).view(*tensor.shape[:-1], -1)
        words = tensor[..., :: len(order)].int()
        for field, index in enumerate(order[1:], start=1):
            words |= tensor[..., index :: len(order)].int().bitwise_left_shift_(field * self.bits)
        return words

    def _order(self) -> tuple[int, ...]:
        return (0, 2, 4, 6, 1, 3, 5, 7) if self.interleaved else tuple(range(32 // self.bits))


@dataclass(frozen=True)
class AddToNibbles(Step):
    """Modulo 16. Adding 8 turns two's complement into the value plus 8."""

    amount: int

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return (tensor + self.amount).bitwise_and_(15)

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return (tensor + (16 - self.amount)).bitwise_and_(15)


@dataclass(frozen=True)
class ToNibbles(Step):
    """From int4 values that each take a whole integer."""

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        for value in map(int, tensor.aminmax()):
            if not -8 <= value <= 7:
                raise MisfitError(f"holds {value}, which does not fit 4 bits")
        return (tensor + 8).to(torch.uint8)

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.to(torch.int8) - 8


@dataclass(frozen=True)
class ToInt8(Step):
    """From integers of any width. Unsigned ones are lowered by 128, codes and zero points alike."""

    unsigned: bool

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        byte = torch.uint8 if self.unsigned else torch.int8
        if tensor.dtype != byte and (lost := tensor.to(byte).to(tensor.dtype) != tensor).any():
            raise MisfitError(f"holds {tensor[lost][0].item()}, which does not fit {byte}")
        return (tensor.to(byte) ^ 128).view(torch.int8) if self.unsigned else tensor.to(byte)

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.view(torch.uint8) ^ 128 if self.unsigned else tensor


@dataclass(frozen=True)
class Repeat(Step):
    """Gives each of the layer's finer groups the scale or zero point of the one that it lies in."""

    source: tuple[int, int]
    result: tuple[int, int]
    rows: tuple[int, ...]  # how often each row is repeated; one number serves for all
    columns: int

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        rows = tensor.reshape(self.source).repeat_interleave(self._counts(tensor), dim=0)
        return rows[: self.result[0]].repeat_interleave(self.columns, dim=1)[:, : self.result[1]]

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        counts = self._counts(tensor)
        return tensor.reshape(self.result)[counts.cumsum(0) - counts, :: self.columns]

    def _counts(self, beside: Tensor) -> Tensor:
        return torch.tensor(self.rows, device=beside.device).expand(self.source[0]).contiguous()


@dataclass(frozen=True)
class OrderByGroup(Step):
    """From each column's group to the order of columns that makes the groups consecutive."""

    group_size: int

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        groups, order = tensor.sort(stable=True)
        if not torch.equal(groups.long(), self._consecutive(tensor)):
            raise MisfitError(f"does not give each group {self.group_size} columns")
        return order.int()

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return self._consecutive(tensor)[tensor.argsort()]

    def _consecutive(self, like: Tensor) -> Tensor:
        return torch.arange(len(like), device=like.device) // self.group_size


@dataclass(frozen=True)
class SortColumns(Step):
    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.index_select(1, siblings("input_order").to(tensor.device))

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.index_select(1, siblings("input_order").argsort().to(tensor.device))


@dataclass(frozen=True)
class Multiply(Step):
    """Folds the scales of another stage in."""

    factors: str

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.float() * siblings(self.factors).float().to(tensor.device)

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        raise MisfitError("cannot be split into its stages again")


@dataclass(frozen=True)
class Reciprocal(Step):
    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.float().reciprocal()

    encode = decode


@dataclass(frozen=True)
class PowersOfTwo(Step):
    """From E8M0 bytes, each of which stands for 2^(byte - 127), or for NaN if it is 255."""

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.view(torch.float8_e8m0fnu).float()

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return tensor.to(torch.float8_e8m0fnu).view(torch.uint8)


@dataclass(frozen=True)
class Implied(Step):
    """Ends the steps of a tensor that says nothing new, and that the layer does not hold."""

    values: tuple[int, ...]  # one serves for all
    shape: tuple[int, ...]
    dtype: torch.dtype
    meaning: str

    def decode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        needed = torch.tensor(self.values, device=tensor.device)
        if not (tensor.float() == needed).all():
            raise MisfitError(f"contradicts config.json, which {self.meaning}")
        return tensor

    def encode(self, tensor: Tensor, siblings: Siblings) -> Tensor:
        return torch.tensor(self.values, dtype=self.dtype, device="cpu").expand(self.shape or (1,))
