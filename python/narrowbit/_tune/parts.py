"""What a plan decides on: layers that share a scheme, or one block's attention."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from narrowbit._calibration.folds import Fold
from narrowbit._calibration.outliers import fused_groups
from narrowbit._nn import QuantizedLinear, Scheme
from narrowbit._nn.float_experts import matrices_of
from narrowbit._nn.float_layers import is_float_linear, weight_of
from narrowbit._selection.patterns import FLOAT

# `optimize` merges these when their schemes agree.
_MERGED_IN_DIFFUSERS = (("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj"))


@dataclass(frozen=True)
class Choice:
    scheme: str
    size: int  # in bytes
    seconds: float
    harm: float


@dataclass(frozen=True)
class Part:
    kind: Literal["layers", "attention"]
    modules: tuple[str, ...]
    weights: int
    choices: tuple[Choice, ...]  # float is the last
    harms: Mapping[str, float]  # also of the schemes that are not among the choices

    @property
    def in_float(self) -> Choice:
        return self.choices[-1]


def sharing_groups(names: Sequence[str], folds: Iterable[Fold]) -> list[tuple[str, ...]]:
    """Fused projections share a scheme, and so do layers that share smoothing factors."""
    groups = {name: {name} for name in names}
    for members in (*fused_groups(names, _MERGED_IN_DIFFUSERS), *(one.consumers for one in folds)):
        joined = set().union(*(groups[name] for name in members))
        groups |= dict.fromkeys(joined, joined)
    place = {name: index for index, name in enumerate(names)}
    return list(dict.fromkeys(tuple(sorted(groups[name], key=place.__getitem__)) for name in names))


def layer_part(
    modules: Mapping[str, nn.Module],
    schemes: Sequence[Scheme],
    harms: Mapping[tuple[str, str], float],
    seconds: Mapping[tuple[str, str], float],
) -> Part:
    """A scheme is no choice unless its harm is known for every layer."""
    choices = [
        Choice(
            scheme.name,
            sum(_quantized_bytes(module, scheme) for module in modules.values()),
            sum(seconds.get((name, scheme.name), 0) for name in modules),
            sum(harms[name, scheme.name] for name in modules),
        )
        for scheme in schemes
        if all((name, scheme.name) in harms for name in modules)
    ]
    matrices = [matrix for module in modules.values() for matrix in _matrices(module)]
    in_float = Choice(
        FLOAT,
        sum(matrix.nbytes for matrix in matrices),
        sum(seconds.get((name, FLOAT), 0) for name in modules),
        0,
    )
    weights = sum(matrix.numel() for matrix in matrices)
    known = {choice.scheme: choice.harm for choice in choices}
    return Part("layers", tuple(modules), weights, (*choices, in_float), known)


def attention_part(name: str, harm: float, seconds: Mapping[tuple[str, str], float]) -> Part:
    """8 bits are a choice only where they were timed."""
    choices = [Choice(FLOAT, 0, seconds.get((name, FLOAT), 0), 0)]
    if (name, "int8") in seconds:
        choices.insert(0, Choice("int8", 0, seconds[name, "int8"], harm))
    return Part("attention", (name,), 0, tuple(choices), {"int8": harm})


def _matrices(module: nn.Module) -> list[Tensor]:
    if is_float_linear(module):
        return [weight_of(module)]
    return [matrix for expert in matrices_of(module) for matrix in expert]


def _quantized_bytes(module: nn.Module, scheme: Scheme) -> int:
    total = 0
    kinds = Counter((matrix.shape, matrix.dtype) for matrix in _matrices(module))
    for ((outputs, inputs), dtype), count in kinds.items():
        empty = QuantizedLinear(inputs, outputs, False, scheme=scheme, device="meta", dtype=dtype)
        total += count * sum(tensor.nbytes for tensor in empty.parameters())
    return total
