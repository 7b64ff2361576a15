"""Every operation against its reference, over random shapes, dtypes, strides and alignments."""

import contextlib
import importlib
import inspect
import pkgutil
import random

import pytest
import torch

from guarded_memory import GuardedAllocations, bits
from narrowbit import compat, ops
from op_cases import OPERATIONS, draw_case, failures_gathered
from op_cases.case import Case
from op_cases.layouts import Scattered
from op_reference import assert_same_bits

pytestmark = pytest.mark.usefixtures("fp32_sums")
each_operation = pytest.mark.parametrize("name", OPERATIONS)


def test_every_public_operation_has_cases():
    interfaces = [name for _, name, _ in pkgutil.iter_modules(compat.__path__) if name[0] != "_"]
    modules = {name: importlib.import_module(f"narrowbit.compat.{name}") for name in interfaces}
    public = {
        f"{prefix}.{name}"
        for prefix, module in {"ops": ops, **modules}.items()
        for name in module.__all__
        if not inspect.isclass(getattr(module, name)) and not name.endswith("_kernel")
    }
    assert public == set(OPERATIONS)


def leave_nans_behind(case):
    """In the workspace, in shared memory and in freed buffers, where the next call may look."""
    tensors = case.tensors()
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensors[name] = tensor.new_empty(tensor.shape)
            bits(tensors[name]).fill_(-1)
    with GuardedAllocations(expects_any=False):  # initcheck takes TMA's stores for no writes
        case.call(**tensors)


def check_among_guards(case, seed, attempt):
    chance = random.Random(f"{seed} {list(case.operands)}")
    share = chance.choice((0, 0.4, 1))
    placed = {
        name: Scattered(operand, chance, is_wild=chance.random() < share)
        for name, operand in case.operands.items()
    }
    tensors = {name: place.tensor for name, place in placed.items()}
    allocates = not any(operand.is_output for operand in case.operands.values())
    with attempt(case, tensors):
        leave_nans_behind(case)
        with GuardedAllocations(expects_any=allocates):
            result = case.call(**tensors)
        faults = [
            f"`{name}`: {fault}" for name, place in placed.items() for fault in place.faults()
        ]
        assert not faults
        case.check(result)


@each_operation
def test_random_calls(backend, name):
    small, large = (20, 5) if name.startswith("ops.") else (6, 1)
    with failures_gathered() as attempt:
        for seed in range(small + large * (backend == "cuda")):
            case = draw_case(name, seed, backend, large=seed >= small)
            check_among_guards(case, seed, attempt)


@each_operation
def test_no_tokens(device, name):
    with failures_gathered() as attempt:
        for seed in range(4):
            check_among_guards(draw_case(name, seed, device, tokens=0), seed, attempt)


def writes_past_its_output(x):
    out = x.new_empty(x.shape).copy_(x)
    out.as_strided((1,), (1,), out.storage_offset() + len(x)).zero_()
    return out


def leaves_a_value_unwritten(x):
    out = x.new_empty(x.shape)
    out[1:] = x[1:]
    return out


def changes_its_input(x):
    out = x.new_empty(x.shape).copy_(x)
    x[3] = 1
    return out


def reads_before_its_input(x):
    before = x.as_strided((1,), (1,), max(x.storage_offset() - 1, 0))
    return x.new_empty(x.shape).copy_(x + 0 * before)


@pytest.mark.parametrize(
    "faulty_copy",
    [writes_past_its_output, leaves_a_value_unwritten, changes_its_input, reads_before_its_input],
)
def test_the_guards_catch_a_faulty_operation(faulty_copy):
    x = torch.zeros(8)
    case = Case(faulty_copy, lambda out: assert_same_bits(out, x), x=x)
    with pytest.raises(AssertionError):
        check_among_guards(case, 0, lambda *_: contextlib.nullcontext())
