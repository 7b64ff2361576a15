"""The core's operations as PyTorch ops. Each writes to outputs that its caller allocates.

An eager call on plain tensors goes straight to C++, which saves some 10 us. Tracing, dispatch modes
and tensors that are more than their memory go through PyTorch's dispatcher.
"""

import functools
from collections.abc import Callable

import torch

from narrowbit._library import native

_LIBRARY = torch.library.Library("narrowbit", "DEF")
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing


def _write_nothing(name: str, *arguments: object) -> None:
    # Without this check, one meta tensor among real ones would leave real outputs unwritten.
    devices = {str(value.device) for value in arguments if isinstance(value, torch.Tensor)}
    if len(devices) > 1:
        raise ValueError(
            f"{name}: tensors are on {' and '.join(sorted(devices))}, but need one device"
        )


def _aligned(value: object) -> object:
    """Some memory-mapped checkpoints hold floats at odd addresses, which C++ may not read."""
    if isinstance(value, torch.Tensor) and value.data_ptr() % value.element_size():
        return value.clone()
    return value


def _define(name: str, parameters: str) -> Callable[..., None]:
    kernel = getattr(native, name)
    _LIBRARY.define(f"{name}({parameters}) -> ()")
    are_outputs = ["!" in parameter for parameter in parameters.split(",")]

    def dispatched(*arguments: object) -> None:
        pairs = zip(arguments, are_outputs, strict=True)
        kernel(True, *(value if is_output else _aligned(value) for value, is_output in pairs))

    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, dispatched, key)
    torch.library.register_fake(
        f"narrowbit::{name}", functools.partial(_write_nothing, name), lib=_LIBRARY
    )
    op = getattr(torch.ops.narrowbit, name).default

    def call(*arguments: object) -> None:
        if _is_compiling() or _dispatch_modes():
            op(*arguments)
        elif _is_jit_tracing():
            raise RuntimeError(f"{name}: torch.jit.trace cannot record it; use torch.export")
        elif kernel(False, *arguments) is NotImplemented:
            op(*arguments)

    return call


_QUANTIZER = "Tensor input, Tensor(a!) codes, Tensor(b!) scales"

quantize_rows = _define(
    "quantize_rows",
    f"{_QUANTIZER}, Tensor? smoothing, Tensor? expert_ids, Tensor? expert_map, Tensor? row_limit, "
    "int row_limit_factor, float? max_code, bool truncate",
)
quantize_rows_with_scales = _define(
    "quantize_rows_with_scales",
    "Tensor input, Tensor scales, Tensor(a!) codes, Tensor? smoothing, bool truncate",
)
quantize_topk = _define(
    "quantize_topk",
    "Tensor input, Tensor smoothing, Tensor expert_ids, Tensor(a!) codes, Tensor(b!) scales, "
    "bool slot_major, bool truncate",
)
quantize_rows_asymmetric = _define(
    "quantize_rows_asymmetric", f"{_QUANTIZER}, Tensor(c!) zero_points"
)
quantize_static = _define(
    "quantize_static", "Tensor input, Tensor scale, Tensor? zero_point, Tensor(a!) codes"
)
quantize_groups = _define(
    "quantize_groups", f"{_QUANTIZER}, int group_size, float min_amax, bool power_of_two"
)
quantize_blocks = _define("quantize_blocks", _QUANTIZER)
quantize_tensor = _define("quantize_tensor", _QUANTIZER)
dequantize = _define(
    "dequantize", "Tensor codes, Tensor scales, Tensor? zero_points, Tensor(a!) out"
)
scaled_matmul = _define(
    "scaled_matmul",
    "Tensor a, Tensor a_scales, Tensor? zero_points, Tensor weight, Tensor weight_scales, "
    "Tensor? weight_row_sums, Tensor? bias, Tensor(a!) out",
)
linear = _define(
    "linear",
    "Tensor input, Tensor weight, Tensor weight_scales, Tensor? bias, int activations, "
    "Tensor? input_scale, Tensor(a!) out",
)
column_amax = _define("column_amax", "Tensor input, Tensor(a!) amax")
squared_error = _define("squared_error", "Tensor candidate, Tensor reference, Tensor(a!) sums")
row_sums = _define("row_sums", "Tensor codes, Tensor(a!) sums")
