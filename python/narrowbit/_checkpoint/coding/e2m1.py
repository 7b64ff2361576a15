"""MXFP4 and NVFP4 layers, whose codes and scales have the same bytes in every format."""

from collections.abc import Sequence

from narrowbit._checkpoint.coding.parts import Coding, Part, find_part
from narrowbit._checkpoint.coding.steps import MisfitError
from narrowbit._checkpoint.description import Layer
from narrowbit._nn.schemes import E2M1_SCHEMES


def e2m1_coding(
    layer: Layer, element: str, codes: str, scales: Sequence[str], global_scale: Part
) -> Coding:
    """`codes` and `scales` are names. Only NVFP4 uses `global_scale`, which must multiply."""
    scheme, (rows, columns) = E2M1_SCHEMES[element], layer.shape
    if columns % scheme.group_size:
        raise MisfitError(
            f"it has {columns} inputs, and {element} needs a multiple of {scheme.group_size}"
        )
    is_nvfp4 = element == "nvfp4"
    grid = (rows, columns // scheme.group_size)
    parts = (
        find_part(layer, codes, ("U8",), (rows, columns // 2)).into("weight"),
        find_part(layer, scales, ("F8_E4M3" if is_nvfp4 else "U8",), grid).into("weight_scale"),
    )
    return Coding(scheme, (*parts, global_scale.into("weight_scale_2")) if is_nvfp4 else parts)
