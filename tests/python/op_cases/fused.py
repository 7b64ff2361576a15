"""Norms and activations, against float64."""

from functools import partial

import torch

import op_reference as reference
from narrowbit import ops
from op_cases.case import Case, cases_of, rows
from op_cases.quantizers import equals
from op_reference import FP8, assert_same_bits, assert_tokens


def shape_of(draw):
    batch = draw.pick((), (1,), (2,), (3,))
    return *batch, draw.tokens(12, 200), draw.size(draw.pick(300, 5000), 4000, step=8)


def vector_for(draw, shape):
    """Or None. It broadcasts to `shape`."""
    *outer, width = shape
    sizes = [draw.pick(1, size) for size in outer][draw.pick(0, 1, 2) :]
    return draw.maybe(draw.gaussian(*sizes, width, dtype=draw.dtype()))


def as_rows(**operands):
    return {name: rows(values) for name, values in operands.items()}


@cases_of(ops, "add_gated")
def add_gated(op, draw):
    x = draw.activations(*shape_of(draw))
    branch, gate = draw.activations(*x.shape, dtype=x.dtype), vector_for(draw, x.shape)
    check = equals(reference.gated_sum(x, branch, gate))
    return Case(op, check, **as_rows(input=x, branch=branch, gate=gate))


@cases_of(ops, "normalize")
def normalize(op, draw):
    x, kind, eps = (
        draw.activations(*shape_of(draw)),
        draw.pick("rms", "layer"),
        draw.pick(1e-6, 0.1),
    )
    branch = draw.maybe(draw.activations(*x.shape, dtype=x.dtype))
    gate = None if branch is None else vector_for(draw, x.shape)
    vectors = {name: vector_for(draw, x.shape) for name in ("weight", "bias", "scale", "shift")}
    code = draw.pick(None, None, torch.int8, FP8)

    def vector(name, otherwise=0):
        return otherwise if vectors[name] is None else vectors[name].double()

    def check(result):
        total = x if branch is None else reference.gated_sum(x, branch, gate)
        assert_same_bits(result[0], total)
        values = total.double()
        if kind == "layer":
            values = values - values.mean(-1, keepdim=True)
        values = values / (values.square().mean(-1, keepdim=True) + eps).sqrt()
        values = (values * vector("weight", 1) + vector("bias")) * (1 + vector("scale"))
        assert_tokens(result[1], values + vector("shift"), x.dtype, code, slack=1e-4)

    call = partial(op, kind=kind, eps=eps, quantize=code)
    return Case(call, check, **as_rows(input=x, branch=branch, gate=gate, **vectors))


@cases_of(ops, "activate")
def activate(op, draw):
    x = draw.gaussian(*shape_of(draw), dtype=draw.dtype(), spread=3)
    times = draw.maybe(draw.gaussian(*x.shape, dtype=x.dtype))
    prefix = draw.maybe(draw.activations(*x.shape[:-1], draw.size(600, step=8), dtype=x.dtype))
    kind, code = draw.pick("silu", "gelu_tanh"), draw.pick(None, None, torch.int8, FP8)

    def check(tokens):
        exact = reference.activation(x.double(), kind) * (1 if times is None else times.double())
        exact = exact if prefix is None else torch.cat([prefix.double(), exact], -1)
        assert_tokens(tokens, exact, x.dtype, code)

    call = partial(op, kind=kind, quantize=code)
    return Case(call, check, **as_rows(input=x, times=times, prefix=prefix))
