"""Reductions for calibration and for the zero-point correction."""

import torch
from torch import Tensor

from narrowbit.ops import _core
from narrowbit.ops._arguments import as_matrix, check_tensor


def column_amax(input: Tensor, running: Tensor | None = None) -> Tensor:
    """Returns the largest magnitude in each column of [..., n], as fp32 [n]. NaN sticks.

    With `running`, an earlier result, that tensor is raised in place and returned.
    """
    check_tensor("column_amax", "input", input)
    if running is None:
        running = input.new_zeros(input.shape[-1], dtype=torch.float32)
    _core.column_amax_into(as_matrix(input), running)
    return running


def squared_error(candidate: Tensor, reference: Tensor) -> Tensor:
    """Returns fp64 `[sum((candidate - reference) ** 2), sum(reference ** 2)]`."""
    check_tensor("squared_error", "candidate", candidate)
    check_tensor("squared_error", "reference", reference)
    if candidate.shape != reference.shape:
        raise ValueError(
            f"squared_error: `reference` has shape {list(reference.shape)}, "
            f"but needs {list(candidate.shape)} like `candidate`"
        )
    sums = candidate.new_zeros(2, dtype=torch.float64)
    _core.squared_error(as_matrix(candidate), as_matrix(reference), sums)
    return sums


def row_sums(codes: Tensor) -> Tensor:
    """Returns the int32 sum of each row of int8 `codes` [m, n]."""
    check_tensor("row_sums", "codes", codes, 2)
    sums = codes.new_empty(codes.shape[0], dtype=torch.int32)
    _core.row_sums(codes, sums)
    return sums
