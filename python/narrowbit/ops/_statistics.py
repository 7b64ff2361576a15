"""Reductions for calibration, the quality gate and the zero-point correction."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowbit.ops import _core
from narrowbit.ops._arguments import as_matrix, check_tensor, check_type


class LogitComparison(NamedTuple):
    """For each position: three fp64 figures in nats, and each model's first likeliest token."""

    reference_loss: Tensor
    candidate_loss: Tensor
    kl: Tensor
    reference_top: Tensor
    candidate_top: Tensor


def _check_shape(operation: str, name: str, value: Tensor, shape: torch.Size, source: str) -> None:
    check_type(operation, name, value)
    if value.shape != shape:
        raise ValueError(
            f"{operation}: `{name}` has shape {list(value.shape)}, "
            f"but needs {list(shape)} like `{source}`"
        )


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
    _check_shape("squared_error", "reference", reference, candidate.shape, "candidate")
    sums = candidate.new_zeros(2, dtype=torch.float64)
    _core.squared_error(as_matrix(candidate), as_matrix(reference), sums)
    return sums


def compare_logits(reference: Tensor, candidate: Tensor, targets: Tensor) -> LogitComparison:
    """Scores two models' logits [..., vocabulary] against the true tokens [...] and each other."""
    check_tensor("compare_logits", "reference", reference)
    positions = reference.shape[:-1]
    _check_shape("compare_logits", "candidate", candidate, reference.shape, "reference")
    _check_shape("compare_logits", "targets", targets, positions, "reference")
    if targets.dtype == torch.int32:
        targets = targets.long()
    figures = reference.new_empty((*positions, 3), dtype=torch.float64)
    choices = reference.new_empty((*positions, 2), dtype=torch.int64)
    _core.compare_logits(
        as_matrix(reference),
        as_matrix(candidate),
        targets.flatten().contiguous(),
        as_matrix(figures),
        as_matrix(choices),
    )
    return LogitComparison(*figures.unbind(-1), *choices.unbind(-1))


def row_sums(codes: Tensor) -> Tensor:
    """Returns the int32 sum of each row of int8 `codes` [m, n]."""
    check_tensor("row_sums", "codes", codes, 2)
    sums = codes.new_empty(codes.shape[0], dtype=torch.int32)
    _core.row_sums(codes, sums)
    return sums
