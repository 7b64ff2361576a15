"""A layer's tensors in the files."""

from dataclasses import dataclass, replace

from narrowbit._checkpoint.coding import (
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

_SCALAR = ((), (1,))


@dataclass(frozen=True)
class Spelling:
    """A layer's entry in the config: what it means, and what only decides the bytes."""

    weights: Weights
    inputs: Inputs | None = None
    unsigned: bool = False
    unsigned_inputs: bool = False
    per_group: bool = False  # integers are then transposed, even if a row is one group
    two_stages: bool = False  # whether int4's values are fp8 codes, with a scale of their own
    interleaved: bool = True  # the pack method "reorder"
    legacy: bool = False  # the scales of groups are then [N, G]


def coding(layer: Layer, spelling: Spelling) -> Coding:
    weights, inputs = spelling.weights, spelling.inputs
    if weights.element in E2M1_SCHEMES:
        factor = find_part(layer, _names("weight", "scale", 1), FLOATS, *_SCALAR)
        return e2m1_coding(layer, weights.element, "weight", _names("weight", "scale"), factor)
    scales, others = _scales(layer, spelling)
    zero_points = input_zero_point = None
    if weights.element in ("int4", "int8"):
        zero_points = _if_needed(layer, _zero_points(layer, spelling), weights.symmetric)
    if inputs is not None and inputs.element == "int8":
        names = _names("input", "zero_point")
        part = _bytes(layer, names, spelling.unsigned_inputs, *_SCALAR)
        input_zero_point = _if_needed(layer, part, inputs.symmetric)
    input_scale = find_part(layer, _names("input", "scale"), FLOATS, *_SCALAR)
    codes = _codes(layer, spelling)
    parts = Parts(codes, scales, zero_points, None, input_scale, input_zero_point, others)
    return assemble(layer, weights, inputs, parts)


def _names(role: str, parameter: str, stage: int = 0) -> list[str]:
    """Some exports keep the names that the tensors have in Quark's own modules."""
    inner = [f"{role}_quantizer.{stage}.{parameter}"]
    if stage:
        return [f"{role}_{parameter}_{stage + 1}", *inner]
    return [f"{role}_{parameter}", f"{role}_quantizer.{parameter}", *inner]


def _if_needed(layer: Layer, zero_point: Part, symmetric: bool) -> Part | None:
    """Quark's loader needs even a symmetric scheme's zero point, so we write it."""
    return None if symmetric and layer.tensors and not zero_point.stored_as else zero_point


def _codes(layer: Layer, spelling: Spelling) -> Part:
    element = spelling.weights.element
    if element == "fp8":
        return find_part(layer, "weight", ("F8_E4M3",), layer.shape)
    rows, columns = layer.shape[::-1] if spelling.per_group else layer.shape
    if element == "int4":
        codes = _nibbles(layer, ["weight"], spelling, (rows,), columns)
    elif spelling.unsigned:
        codes = find_part(layer, "weight", ("U8",), (rows, columns)).then(steps.ToInt8(True))
    else:
        codes = find_part(layer, "weight", ("I8",), (rows, columns))
    return codes.then(steps.Transpose()) if spelling.per_group else codes


def _scales(layer: Layer, spelling: Spelling) -> tuple[Part, tuple[Part, ...]]:
    names = _names("weight", "scale")
    if spelling.two_stages:
        outer = find_part(layer, names, FLOATS, *_SCALAR)
        inner = find_part(layer, _names("weight", "scale", 1), FLOATS, layer.shape[:1])
        scales = replace(outer, kept=True).then(steps.Multiply(inner.name))
        return scales, (replace(inner, kept=True),)
    if not spelling.per_group:
        return find_part(layer, names, FLOATS, *_shapes(layer, spelling)), ()
    grid = spelling.weights.grid(layer.shape)
    scales = find_part(layer, names, FLOATS, grid[::-1], grid)
    is_transposed = not spelling.legacy if grid == grid[::-1] else scales.shape != grid
    return scales.then(steps.Transpose()) if is_transposed else scales, ()


def _shapes(layer: Layer, spelling: Spelling) -> list[tuple[int, ...]]:
    """Quark itself writes the one of lowest rank."""
    return sorted(grid_shapes(layer, spelling.weights), key=len)


def _zero_points(layer: Layer, spelling: Spelling) -> Part:
    names = _names("weight", "zero_point", int(spelling.two_stages))
    rows, groups = spelling.weights.grid(layer.shape)
    if spelling.weights.element == "int8":
        if not spelling.per_group:
            return _bytes(layer, names, spelling.unsigned, *_shapes(layer, spelling))
        return _bytes(layer, names, spelling.unsigned, (groups, rows)).then(steps.Transpose())
    if spelling.per_group:
        return _nibbles(layer, names, spelling, (groups,), rows).then(steps.Transpose())
    return _nibbles(layer, names, spelling, (), rows).then(steps.Reshape((rows,), (rows, 1)))


def _bytes(layer: Layer, names: list[str], unsigned: bool, *shapes: tuple[int, ...]) -> Part:
    part = find_part(layer, names, ("U8" if unsigned else "I8", "I32"), *shapes)
    return part.then(steps.ToInt8(unsigned)) if unsigned or part.stored_as == "I32" else part


def _nibbles(
    layer: Layer, names: list[str], spelling: Spelling, rows: tuple[int, ...], count: int
) -> Part:
    unpack = steps.Unpack(4, count, spelling.interleaved)
    part = find_part(layer, names, ("I32",), (*rows, unpack.words())).then(unpack)
    return part if spelling.unsigned else part.then(steps.AddToNibbles(8))
