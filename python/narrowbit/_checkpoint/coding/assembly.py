"""Picks the scheme that runs a stored layer, and completes the steps that lead to it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from narrowbit._checkpoint.coding import steps
from narrowbit._checkpoint.coding.parts import Coding, Part, find_part
from narrowbit._checkpoint.coding.specs import BLOCK, CHANNEL, CODE_DTYPES, TENSOR, Inputs, Weights
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.files import FLOATS
from narrowbit._nn.schemes import (
    EIGHT_BIT_GROUP_SIZES,
    GROUP_SIZES,
    Scheme,
    eight_bit_scheme,
    four_bit_scheme,
)
from narrowbit.ops._arguments import BLOCK_SIZE

_INT4_ZERO = 8


@dataclass(frozen=True)
class Parts:
    """A format's tensors, each with the steps to a common form.

    In that form codes are [N, K], and int4's are their value plus 8, in a uint8. Zero points are
    like codes, and are laid out as the scales are: in the grid of the `Weights`.
    """

    codes: Part
    scales: Part
    zero_points: Part | None = None  # a symmetric scheme's are checked to be zero
    groups: Part | None = None  # the group of each column
    input_scale: Part | None = None
    input_zero_point: Part | None = None
    others: tuple[Part, ...] = ()


def grid_shapes(layer: Layer, weights: Weights) -> list[tuple[int, ...]]:
    """The shapes in which files hold the scales, if a row's are adjacent. Ours comes first."""
    if weights.span == TENSOR:
        return [(1,), (), (1, 1), *([(len(layer.fused_rows),)] if layer.fused_rows else [])]
    grid = weights.grid(layer.shape)
    return [grid, grid[:1]] if weights.span == CHANNEL else [grid]


def zero_bias(layer: Layer) -> tuple[Part, ...]:
    """Some producers store a bias of zeros for a layer that has none."""
    if layer.has_bias or "bias" not in layer.tensors:
        return ()
    zeros = steps.Implied((0,), layer.shape[:1], torch.float32, "gives the layer no bias")
    return (find_part(layer, "bias", FLOATS, layer.shape[:1]).then(zeros),)


def assemble(layer: Layer, weights: Weights, inputs: Inputs | None, parts: Parts) -> Coding:
    is_per_part = weights.span == TENSOR and math.prod(parts.scales.shape) > 1
    reordered = parts.groups is not None and _is_reordered(layer, parts.groups, weights)
    scheme = _scheme(layer, replace(weights, span=CHANNEL) if is_per_part else weights, inputs)
    if scheme.packing == "int4":
        scheme = four_bit_scheme(
            "int4", scheme.group_size, symmetric=weights.symmetric, reordered=reordered
        )
    elif reordered:
        raise steps.MisfitError(f"g_idx reorders its {weights.element} columns; only int4's may be")

    grid = (len(layer.fused_rows), 1) if is_per_part else weights.grid(layer.shape)
    repeat = _repeat(layer, weights, scheme, grid)
    found = [
        _codes(layer, scheme, parts.codes),
        parts.scales.then(*repeat).into("weight_scale"),
        *_input_parts(scheme, parts),
        *parts.others,
    ]
    if parts.zero_points is not None:
        found.append(_zero_points(layer, scheme, parts.zero_points, grid, repeat))
    if parts.groups is not None:
        order = parts.groups.then(steps.OrderByGroup(weights.span[1] or layer.shape[1]))
        found.append(order.into("input_order") if reordered else replace(order, kept=True))
    return Coding(scheme, tuple(found))


def _is_reordered(layer: Layer, groups: Part, weights: Weights) -> bool:
    if (stored := layer.tensors.get(groups.name)) is None:
        return True  # to be written, or to be reported missing
    stored.check_header(groups.dtypes, groups.shape)
    return bool((stored.read().diff() < 0).any())


def _scheme(layer: Layer, weights: Weights, inputs: Inputs | None) -> Scheme:
    if weights.element == "int4":
        return four_bit_scheme("int4", _group_size(layer, weights, GROUP_SIZES))
    dtype, fields = CODE_DTYPES[weights.element], {"symmetric": weights.symmetric}
    if weights.span in (TENSOR, CHANNEL) or (weights.span, weights.element) == (BLOCK, "fp8"):
        return eight_bit_scheme(
            dtype,
            "tensor" if weights.span == TENSOR else "block" if weights.span[1] else "channel",
            inputs.activations if inputs else "float",
            symmetric_inputs=inputs is None or inputs.symmetric,
            **fields,
        )
    # Kernels take groups of 128, and no larger ones.
    sizes = tuple(size for size in EIGHT_BIT_GROUP_SIZES if size <= BLOCK_SIZE)
    size = _group_size(layer, weights, sizes)
    return eight_bit_scheme(dtype, "group", "float", group_size=size, **fields)


def _group_size(layer: Layer, weights: Weights, sizes: tuple[int, ...]) -> int:
    """The largest of our sizes whose groups each lie within a stored one."""
    stored, columns = weights.span[1], layer.shape[1]
    if (size := math.gcd(stored, columns, sizes[-1])) < sizes[0]:
        found = f"groups of {stored}" if stored % sizes[0] else f"{columns} inputs"
        raise steps.MisfitError(
            f"it has {found}, and {weights.element} needs a multiple of {sizes[0]}"
        )
    return size


def _repeat(
    layer: Layer, weights: Weights, scheme: Scheme, grid: tuple[int, int]
) -> tuple[steps.Step, ...]:
    """The step from the stored grid of scales to the scheme's, if they differ."""
    rows, columns = layer.shape
    if scheme.granularity == "group":
        result = (rows, columns // scheme.group_size)
        counts = (weights.span[0] or rows,), (weights.span[1] or columns) // scheme.group_size
        return () if grid == result else (steps.Repeat(grid, result, *counts),)
    if weights.span == TENSOR and scheme.granularity == "channel":
        return (steps.Repeat(grid, (rows, 1), layer.fused_rows, 1),)
    return ()


def _codes(layer: Layer, scheme: Scheme, codes: Part) -> Part:
    if scheme.packing != "int4":
        return codes.into("weight")
    if scheme.reordered:
        codes = codes.then(steps.SortColumns())
    return codes.then(steps.Unpack(4, layer.shape[1]).inverse()).into("weight_packed")


def _zero_points(
    layer: Layer, scheme: Scheme, part: Part, grid: tuple[int, int], repeat: tuple[steps.Step, ...]
) -> Part:
    is_int4 = scheme.packing == "int4"
    if scheme.symmetric:
        if is_int4:
            return part.then(steps.Implied((_INT4_ZERO,), grid, torch.uint8, "says symmetric"))
        shape = grid if scheme.granularity == "group" else part.shape
        return part.then(steps.Implied((0,), shape, torch.int8, "says symmetric"))
    part = part.then(*repeat)
    if is_int4:  # eight rows to a word
        pack = steps.Unpack(4, layer.shape[0]).inverse()
        part = part.then(steps.Transpose(), pack, steps.Transpose())
    return part.into("weight_zero_point")


def _input_parts(scheme: Scheme, parts: Parts) -> Iterator[Part]:
    if scheme.activations != "static":
        return
    assert parts.input_scale is not None
    yield parts.input_scale.into("input_scale")
    if (zero_point := parts.input_zero_point) is None:
        return
    if scheme.symmetric_inputs:
        yield zero_point.then(steps.Implied((0,), (), torch.int8, "says symmetric"))
    else:
        yield zero_point.into("input_zero_point")
