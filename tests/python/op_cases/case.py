"""One call of an operation, and the register of the functions that make such calls."""

import contextlib
import enum
import functools
import traceback
from dataclasses import dataclass

import pytest
import torch

from op_cases.draw import Draw

OPERATIONS = {}


class Freedom(enum.Enum):
    """The layouts that an operation promises to take."""

    ANY = "any strides and alignment"
    ROWS = "a contiguous last dimension, aligned on a GPU"
    DENSE = "contiguous, of any alignment"


@dataclass(frozen=True)
class Operand:
    values: torch.Tensor
    freedom: Freedom = Freedom.ANY
    is_output: bool = False


def rows(values, is_output=False):
    return None if values is None else Operand(values, Freedom.ROWS, is_output)


def dense(values, is_output=False):
    return None if values is None else Operand(values.contiguous(), Freedom.DENSE, is_output)


def output(values):
    return Operand(values, is_output=True)


class Case:
    """`call` takes the operands by name, and returns all that it made or wrote, for `check`."""

    def __init__(self, call, check, /, **operands):
        self.call, self.check, self.title = call, check, ""
        self.operands = {
            name: operand if isinstance(operand, Operand) else Operand(operand)
            for name, operand in operands.items()
            if operand is not None
        }

    def tensors(self):
        """The operands for one call, which leaves the case as it was."""
        return {
            name: operand.values.clone() if operand.is_output else operand.values
            for name, operand in self.operands.items()
        }


def cases_of(module, *names, **options):
    """Registers a function of the operation, a `Draw` and `options` that returns a `Case`."""

    def register(make):
        for name in names:
            key = f"{module.__name__.rpartition('.')[2]}.{name}"
            assert key not in OPERATIONS
            OPERATIONS[key] = functools.partial(make, getattr(module, name), **options)
        return make

    return register


def draw_case(name, seed, device, **options):
    draw = Draw(f"{name} {seed}", device, **options)
    case = OPERATIONS[name](draw)
    case.title = f"draw_case({name!r}, {seed}, {device!r}, **{options})"
    return case


def describe(tensors):
    return "".join(
        f"\n  {name}: {tensor.dtype} {list(tensor.shape)}, strides {tensor.stride()}, "
        f"from {tensor.storage_offset()}"
        for name, tensor in tensors.items()
    )


@contextlib.contextmanager
def failures_gathered():
    """Gives a context for each attempt, and fails at the end: the pattern points to the fault."""
    failures = []

    @contextlib.contextmanager
    def attempt(case, tensors):
        try:
            yield
        except (AssertionError, ValueError):
            failures.append((case.title, f"{describe(tensors)}\n{traceback.format_exc(-2)}"))
        except Exception as error:
            error.add_note(case.title + describe(tensors))
            raise

    yield attempt
    if failures:
        titles = dict.fromkeys(title for title, _ in failures)
        shown = map("".join, failures[:: len(failures) // 3 + 1])
        pytest.fail("\n".join([f"{len(failures)} calls went wrong:", *titles, "", *shown]), False)
