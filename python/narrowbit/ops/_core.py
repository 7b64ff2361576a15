"""The core's operations as PyTorch ops. Each writes to outputs that its caller allocates.

An eager call on plain tensors goes straight to C++, which saves some 10 us. Tracing, dispatch modes
and tensors that are more than their memory go through PyTorch's dispatcher.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from narrowbit._library import native

LIBRARY = torch.library.Library("narrowbit", "DEF")
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_is_jit_tracing = torch._C._is_tracing
_increment_version = torch._C._increment_version


def is_traced() -> bool:
    if _is_compiling() or _dispatch_modes():
        return True
    return bool(_function_modes() and torch._ops._len_torch_dispatch_stack_pre_dispatch())


def check_one_device(name: str, *arguments: object) -> None:
    """All that a fake kernel does: a meta tensor among real ones would leave outputs unwritten."""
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
    LIBRARY.define(f"{name}({parameters}) -> ()")
    are_outputs = ["!" in parameter for parameter in parameters.split(",")]

    def dispatched(*arguments: object) -> None:
        pairs = zip(arguments, are_outputs, strict=True)
        kernel(True, *(value if is_output else _aligned(value) for value, is_output in pairs))

    for key in ("CPU", "CUDA"):
        LIBRARY.impl(name, dispatched, key)
    torch.library.register_fake(
        f"narrowbit::{name}", functools.partial(check_one_device, name), lib=LIBRARY
    )
    op = getattr(torch.ops.narrowbit, name).default

    def call(*arguments: object) -> None:
        if is_traced():
            op(*arguments)
        elif _is_jit_tracing():
            raise RuntimeError(f"{name}: torch.jit.trace cannot record it; use torch.export")
        elif kernel(False, *arguments) is NotImplemented:
            op(*arguments)

    return call


def _for_callers_outputs(call: Callable[..., None], start: int, stop: int) -> Callable[..., None]:
    """`call`, for when arguments `start` to `stop` are the user's tensors and not fresh ones."""

    def call_into(*arguments: Any) -> None:
        outputs = arguments[start:stop]
        if not _is_compiling():
            call(*arguments)
            # So that autograd notices, as for any `out=`.
            _increment_version([out for out in outputs if out is not None])
            return
        # Inductor hands a mutating op the wrong part of a view whose offset is dynamic.
        stand_ins = [_dense_copy(out) if _is_view(out) else out for out in outputs]
        call(*arguments[:start], *stand_ins, *arguments[stop:])
        for out, stand_in in zip(outputs, stand_ins, strict=True):
            if _is_view(out):
                out.copy_(stand_in)

    return call_into


def _is_view(out: torch.Tensor | None) -> bool:
    return out is not None and out._base is not None


def _dense_copy(out: torch.Tensor) -> torch.Tensor:
    """Keeps the memory order of the rows, which decides where their scales go."""
    if out.dim() == 3:
        (m, k, _), (outer, inner, _) = out.shape, out.stride()
        if m > 1 and outer <= (k - 1) * inner:
            if inner <= (m - 1) * outer:
                raise ValueError("under torch.compile, output rows may not interleave or overlap")
            return out.new_empty(k, m, out.shape[2]).transpose(0, 1).copy_(out)
    return out.new_empty(out.shape).copy_(out)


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
quantize_groups = _define("quantize_groups", f"{_QUANTIZER}, float min_amax, bool power_of_two")
quantize_blocks = _define("quantize_blocks", _QUANTIZER)
quantize_tensor = _define("quantize_tensor", _QUANTIZER)
dequantize = _define(
    "dequantize", "Tensor codes, Tensor scales, Tensor? zero_points, Tensor(a!) out"
)
scaled_matmul = _define(
    "scaled_matmul",
    "Tensor a, Tensor a_scales, Tensor? zero_points, Tensor weight, Tensor weight_scales, "
    "Tensor? weight_row_sums, Tensor? bias, Tensor? residual, Tensor? gate, Tensor(a!) out",
)
LINEAR_PARAMETERS = (
    "Tensor input, Tensor weight, Tensor weight_scales, Tensor? bias, int activations, "
    "Tensor? input_scale"
)
linear = _define("linear", f"{LINEAR_PARAMETERS}, Tensor(a!) out")
grouped_matmul = _define(
    "grouped_matmul",
    "Tensor a, Tensor? a_scales, Tensor expert_ids, Tensor weight, Tensor weight_scales, "
    "Tensor? bias, Tensor(a!) out",
)
FOUR_BIT_PARAMETERS = (
    "SymInt rows, SymInt columns, int format, int block_size, Tensor codes, Tensor scales, "
    "Tensor? zero_points, Tensor? nested_table, Tensor? nested_scales, Tensor? nested_offset, "
    "int nested_block_size, Tensor? global_scale"
)
quantize_4bit = _define(
    "quantize_4bit",
    "Tensor input, SymInt rows, SymInt columns, int format, int block_size, Tensor(a!) codes, "
    "Tensor(b!) scales, Tensor? zero_points, Tensor(c!)? nested_table, Tensor(d!)? nested_scales, "
    "Tensor(e!)? nested_offset, int nested_block_size, Tensor? global_scale",
)
search_int4_scales = _define(
    "search_int4_scales", "Tensor weight, Tensor importance, Tensor(a!) scales, Tensor(b!) errors"
)
round_int4_compensating = _define(
    "round_int4_compensating",
    "Tensor weight, Tensor steps, Tensor feedback, Tensor(a!) errors, Tensor(b!) codes",
)
dequantize_4bit = _define("dequantize_4bit", f"{FOUR_BIT_PARAMETERS}, Tensor(a!) out")
write_4bit_table = _define("write_4bit_table", "int format, Tensor(a!) out")
LINEAR_4BIT_PARAMETERS = f"Tensor input, Tensor? bias, {FOUR_BIT_PARAMETERS}"
linear_4bit = _define("linear_4bit", f"{LINEAR_4BIT_PARAMETERS}, Tensor(a!) out")
column_amax = _define("column_amax", "Tensor input, Tensor(a!) amax")
squared_error = _define("squared_error", "Tensor candidate, Tensor reference, Tensor(a!) sums")
compare_logits = _define(
    "compare_logits",
    "Tensor reference, Tensor candidate, Tensor targets, Tensor(a!) figures, Tensor(b!) choices",
)
row_sums = _define("row_sums", "Tensor codes, Tensor(a!) sums")
_HEADS = "bool heads_are_third, Tensor input"
quantize_token_groups = _define(
    "quantize_token_groups",
    f"{_HEADS}, Tensor(a!) codes, Tensor(b!) scales, int group_size, Tensor? mean, float factor, "
    "int pad_to",
)
subtract_mean = _define("subtract_mean", f"{_HEADS}, Tensor(a!) smoothed, Tensor(b!) mean")
quantize_channels = _define(
    "quantize_channels",
    f"{_HEADS}, Tensor(a!) codes, Tensor(b!) scales, float max_code, Tensor(c!)? means",
)
_OPERANDS = "Tensor query, Tensor key, Tensor value"
_SOFTMAX = "float? scale, int causal, bool smooth_keys, Tensor(a!) out, Tensor(b!)? log_sum_exp"
attention = _define("attention", f"{_OPERANDS}, Tensor? mask, {_SOFTMAX}")
packed_attention = _define(
    "packed_attention", f"{_OPERANDS}, Tensor query_starts, Tensor key_starts, {_SOFTMAX}"
)
_RESULT = "Tensor(b!) out, Tensor(c!)? scales"
add_gated = _define("add_gated", "Tensor input, Tensor branch, Tensor? gate, Tensor(a!) sum")
normalize = _define(
    "normalize",
    "Tensor input, bool centres, float eps, Tensor? weight, Tensor? bias, Tensor? scale, "
    f"Tensor? shift, Tensor? branch, Tensor? gate, Tensor(a!)? sum, {_RESULT}",
)
activate = _define(
    "activate", f"Tensor input, bool is_gelu, Tensor? times, Tensor? prefix, {_RESULT}"
)
gated_matmul = _define(
    "gated_matmul",
    "Tensor a, Tensor a_scales, Tensor weight, Tensor weight_scales, Tensor? bias, bool is_gelu, "
    f"Tensor(a!) scratch, {_RESULT}",
)
rotate_heads = _define(
    "rotate_heads",
    "Tensor query, Tensor key, Tensor? value, Tensor? cos, Tensor? sin, bool pairs_neighbours, "
    "Tensor? query_norm, Tensor? key_norm, float eps, Tensor? start, Tensor(a!) query_out, "
    "Tensor(b!) key_out, Tensor(c!)? value_out, Tensor(d!)? key_scales, Tensor(e!)? value_scales",
)
decode_attention = _define(
    "decode_attention",
    "Tensor query, Tensor keys, Tensor? key_scales, Tensor values, Tensor? value_scales, "
    f"Tensor length, float? scale, Tensor? mask, int window, {_RESULT}",
)

rotate_heads_into = _for_callers_outputs(rotate_heads, 10, 15)
quantize_rows_into = _for_callers_outputs(quantize_rows, 1, 3)
quantize_topk_into = _for_callers_outputs(quantize_topk, 3, 5)
dequantize_4bit_into = _for_callers_outputs(dequantize_4bit, 12, 13)
column_amax_into = _for_callers_outputs(column_amax, 1, 2)
