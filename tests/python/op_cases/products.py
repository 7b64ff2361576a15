"""Products with 8-bit weights: int8 bit for bit, and the others within the error of their sums."""

import math
from functools import partial

import torch

import op_reference as reference
from narrowbit import ops
from op_cases.case import Case, cases_of, rows
from op_cases.quantizers import scale_shape
from op_reference import (
    FP8,
    assert_close_product,
    assert_same_bits,
    assert_tokens,
    decode,
    sum_error_of,
)


def sizes(draw, step=1):
    """M, N and K."""
    k = draw.size(draw.pick(300, 1700), 1000)
    return draw.tokens(draw.pick(17, 140), 2000), draw.size(200, 3000, step), k


def assert_product(out, a, a_scales, weight, weight_scales, bias, zero_points=None):
    if a.dtype == torch.int8:
        operands = a, a_scales, weight, weight_scales, bias
        assert_same_bits(out, reference.int8_matmul(*operands, out.dtype, zero_points))
    else:
        values = a if a_scales is None else decode(a, a_scales)
        assert_close_product(out, values, decode(weight, weight_scales), bias, sum_error_of(a))


@cases_of(ops, "scaled_matmul")
def scaled_matmul(op, draw):
    code, dtype = draw.pick(torch.int8, FP8), draw.dtype()
    # An fp8 product has no one right rounding to add a residual to.
    has_residual, has_zeros = (draw.maybe() and code == torch.int8 for _ in range(2))
    m, n, k = sizes(draw, 8 if has_residual else 1)
    operands = {
        "a": draw.codes(m, k, dtype=code),
        "a_scales": draw.scales(*scale_shape(draw, m, k, code == FP8)),
        "weight": draw.codes(n, k, dtype=code),
        "weight_scales": draw.scales(*scale_shape(draw, n, k, code == FP8)),
        "bias": draw.maybe(draw.gaussian(n, dtype=draw.dtype())),
    }
    sums = residual = gate = zeros = None
    if has_zeros:
        zeros = draw.integers(-128, 128, draw.pick(1, m), 1, dtype=torch.int32)
        sums = draw.maybe(operands["weight"].sum(1).int())
    if has_residual:
        residual = draw.gaussian(m, n, dtype=dtype)
        gate = draw.maybe(draw.gaussian(draw.pick(1, 1, m), n, dtype=draw.dtype()))

    def check(out):
        assert out.dtype == dtype
        if residual is None:
            assert_product(out, **operands, zero_points=zeros)
        else:
            product = reference.int8_matmul(**operands, dtype=dtype, zero_points=zeros)
            assert_same_bits(out, reference.gated_sum(residual, product, gate))

    extras = {"weight_row_sums": sums, "residual": rows(residual), "gate": rows(gate)}
    return Case(partial(op, out_dtype=dtype), check, **operands, zero_points=zeros, **extras)


@cases_of(ops, "gated_matmul")
def gated_matmul(op, draw):
    # int8, as an fp8 product has no one right rounding to activate.
    (m, n, k), dtype = sizes(draw, 16), draw.dtype()
    kind, code = draw.pick("silu", "gelu_tanh"), draw.pick(None, None, torch.int8, FP8)
    operands = {
        "a": draw.codes(m, k, dtype=torch.int8),
        "a_scales": draw.scales(*scale_shape(draw, m, k, False)),
        "weight": draw.codes(n, k, dtype=torch.int8),
        "weight_scales": draw.scales(*scale_shape(draw, n, k, False)),
        "bias": draw.maybe(draw.gaussian(n, dtype=draw.dtype())),
    }

    def check(tokens):
        gates, factors = reference.int8_matmul(**operands, dtype=dtype).double().chunk(2, -1)
        assert_tokens(tokens, reference.activation(gates, kind) * factors, dtype, code)

    return Case(partial(op, kind=kind, out_dtype=dtype, quantize=code), check, **operands)


@cases_of(ops, "linear")
def linear(op, draw):
    code, (m, n, k) = draw.pick(torch.int8, FP8), sizes(draw)
    mode = draw.pick("float", "token", "static", "group" if code == FP8 else "token")
    x = draw.activations(m, k)
    layer = {
        "weight": draw.codes(n, k, dtype=code),
        "weight_scales": draw.scales(*scale_shape(draw, n, k, code == FP8 or mode == "float")),
        "bias": draw.maybe(draw.gaussian(n, dtype=draw.dtype())),
    }
    scale = draw.scales(1) * 100 if mode == "static" else None
    kernel = partial(ops.linear_kernel, x, **layer)

    def quantized_input():
        # A GPU with no fp8 unit leaves the input float.
        as_asked = kernel(activations=mode, input_scale=scale)
        if mode == "float" or (x.is_cuda and as_asked == kernel(activations="float")):
            return x, None
        if mode == "static":
            return reference.static(x, scale, code).to(x.device), scale
        quantize = reference.per_token if mode == "token" else reference.per_group
        return tuple(part.to(x.device) for part in quantize(x, code))

    def check(out):
        assert out.dtype == x.dtype
        assert_product(out, *quantized_input(), **layer)

    return Case(partial(op, activations=mode), check, input=x, **layer, input_scale=scale)


@cases_of(ops, "grouped_matmul")
def grouped_matmul(op, draw):
    code, dtype, is_weight_only = draw.pick(torch.int8, FP8), draw.dtype(), draw.pick(0, 0, 1)
    tokens, experts = draw.tokens(70, 1500), draw.size(5, 16)
    n, k = draw.size(140, 400), draw.size(400, 600)
    groups = math.ceil(k / 128) if code == FP8 or is_weight_only else 1
    blocks = [(n, groups), (math.ceil(n / 128), groups)] if groups > 1 else []
    operands = {
        "a": draw.activations(tokens, k) if is_weight_only else draw.codes(tokens, k, dtype=code),
        "a_scales": None if is_weight_only else draw.scales(tokens, draw.pick(1, groups)),
        "weight": draw.codes(experts, n, k, dtype=code),
        "weight_scales": draw.scales(experts, *draw.pick((n, 1), (1, 1), *blocks)),
        "expert_ids": draw.integers(-1, experts + 1, tokens, *draw.pick((), (1,), (2,), (3,))),
        "bias": draw.maybe(draw.gaussian(experts, n, dtype=draw.dtype())),
    }

    def check(out):
        assert out.dtype == dtype
        reference.assert_grouped_product(out, **operands)

    return Case(partial(op, a_scales=None, out_dtype=dtype), check, **operands)
