"""A layer's tensors in the files."""

from dataclasses import replace

import torch

from narrowbit._checkpoint.coding import (
    TENSOR,
    Coding,
    Inputs,
    Part,
    Parts,
    Weights,
    assemble,
    e2m1_coding,
    find_part,
    grid_shapes,
    steps,
)
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.files import FLOATS
from narrowbit._nn.schemes import E2M1_SCHEMES

_SCALAR = ((1,), ())


def coding(
    layer: Layer, weights: Weights, inputs: Inputs | None, *, packed: bool, reordered: bool
) -> Coding:
    if weights.element in E2M1_SCHEMES:
        divisor = replace(find_part(layer, "weight_global_scale", FLOATS, *_SCALAR), kept=True)
        factor = divisor.then(steps.Reciprocal())
        return e2m1_coding(layer, weights.element, "weight_packed", ["weight_scale"], factor)
    shapes = grid_shapes(layer, weights)
    codes, others = _packed_codes(layer, weights) if packed else _plain_codes(layer, weights)
    zero_points = None
    if packed and weights.span != TENSOR and not weights.symmetric:
        rows, columns = weights.grid(layer.shape)
        unpack, *to_codes = _unpacking(weights, rows)
        zero_points = find_part(layer, "weight_zero_point", ("I32",), (unpack.words(), columns))
        zero_points = zero_points.then(steps.Transpose(), unpack, steps.Transpose(), *to_codes)
    elif not weights.symmetric:
        zero_points = _zero_point(layer, "weight_zero_point", *shapes)
        if weights.element == "int4":
            grid = steps.Reshape(zero_points.shape, weights.grid(layer.shape))
            zero_points = zero_points.then(steps.ToNibbles(), grid)
    groups = find_part(layer, "weight_g_idx", ("I32", "I64"), layer.shape[1:])
    has_input_zero = inputs is not None and not inputs.symmetric
    parts = Parts(
        codes,
        find_part(layer, "weight_scale", FLOATS, *shapes),
        zero_points,
        groups if reordered or groups.stored_as else None,
        find_part(layer, "input_scale", FLOATS, *_SCALAR),
        _zero_point(layer, "input_zero_point", *_SCALAR) if has_input_zero else None,
        others,
    )
    return assemble(layer, weights, inputs, parts)


def _plain_codes(layer: Layer, weights: Weights) -> tuple[Part, tuple[Part, ...]]:
    codes = find_part(
        layer, "weight", ("F8_E4M3" if weights.element == "fp8" else "I8",), layer.shape
    )
    return codes.then(steps.ToNibbles()) if weights.element == "int4" else codes, ()


def _packed_codes(layer: Layer, weights: Weights) -> tuple[Part, tuple[Part, ...]]:
    unpack, *to_codes = _unpacking(weights, layer.shape[1])
    codes = find_part(layer, "weight_packed", ("I32",), (layer.shape[0], unpack.words()))
    shape = find_part(layer, "weight_shape", ("I64", "I32"), (2,))
    if weights.element == "int4":
        shape = shape.into("weight_shape")
    else:
        meaning = f"gives the weight shape {list(layer.shape)}"
        shape = shape.then(steps.Implied(layer.shape, (2,), torch.int64, meaning))
    return codes.then(unpack, *to_codes), (shape,)


def _unpacking(
    weights: Weights, count: int
) -> tuple[steps.Unpack] | tuple[steps.Unpack, steps.Step]:
    """Each value is stored raised by half its range."""
    if weights.element == "int4":
        return (steps.Unpack(4, count),)
    return steps.Unpack(8, count), steps.ToInt8(unsigned=True)


def _zero_point(layer: Layer, name: str, *shapes: tuple[int, ...]) -> Part:
    part = find_part(layer, name, ("I8", "I32"), *shapes)
    return part.then(steps.ToInt8(unsigned=False)) if part.stored_as == "I32" else part
