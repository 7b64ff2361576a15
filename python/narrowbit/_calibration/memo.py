"""Lets a caller keep the results of long steps, so that interrupted work resumes."""

from collections.abc import Callable

from torch import Tensor

Tensors = dict[str, Tensor]
# Given a step's name and its work, returns what that work gives.
Memo = Callable[[str, Callable[[], Tensors]], Tensors]


def no_memo(step: str, work: Callable[[], Tensors]) -> Tensors:
    return work()
