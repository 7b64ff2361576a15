"""The 4-bit operations, and their forms in bitsandbytes' and axolotl's interfaces."""

import dataclasses
from functools import partial

import pytest
import torch

import e2m1_reference
import four_bit_reference as reference
from four_bit_reference import KINDS, tensors_of, with_each_tensor
from narrowbit import ops
from narrowbit.compat import axolotl, bitsandbytes
from op_cases.case import Case, cases_of, dense
from op_cases.quantizers import equals
from op_reference import assert_same_bits, poisoned

TABLE_KINDS = [kind for kind, (format, *_) in KINDS.items() if format != "int4"]
# Files hold no negative zero.
STORED_TABLES = {format: table + 0.0 for format, table in reference.TABLES.items()}
ALL_KINDS = [*KINDS, *e2m1_reference.BLOCK_SIZES]


def block_size_of(draw):
    return draw.pick(32, 64, 64, 128, draw.pick(*reference.BLOCK_SIZES))


def assert_quantized(actual, x, format, block_size, nested, scale_dtype=None):
    expected = reference.quantize(x, format, block_size, scale_dtype)
    if nested:
        mean = expected.scales.double().mean().nan_to_num().item()
        assert actual.nested_offset.item() == pytest.approx(mean, rel=2**-22, abs=2**-149)
        expected = reference.nest(expected, actual.nested_offset)
    assert (actual.format, tuple(actual.shape), actual.block_size) == (format, x.shape, block_size)
    assert tensors_of(actual).keys() == tensors_of(expected).keys()
    assert_same_bits(tuple(tensors_of(actual).values()), tuple(tensors_of(expected).values()))


def floats_of(draw):
    return draw.activations(*draw.leading(40, 500), draw.size(600, 2000))


@cases_of(ops, "quantize_4bit")
def quantize(op, draw):
    options = {"format": draw.pick(*reference.FORMATS), "block_size": block_size_of(draw)}
    if options["format"] == "int4":
        x = draw.activations(draw.tokens(40, 400), draw.size(600, 2000, options["block_size"]))
        options |= {"nested": False, "scale_dtype": draw.maybe(draw.dtype())}
    else:
        x, options["nested"] = floats_of(draw), draw.pick(False, True)
    return Case(partial(op, **options), partial(assert_quantized, x=x, **options), input=x)


@cases_of(bitsandbytes, "quantize_4bit", format=None)
@cases_of(bitsandbytes, "quantize_nf4", format="nf4")
@cases_of(bitsandbytes, "quantize_fp4", format="fp4")
def quantize_with_state(op, draw, format):
    x, block_size, nested = floats_of(draw), block_size_of(draw), draw.pick(False, True)
    if format is None:
        format = draw.pick("nf4", "fp4")
        op = partial(op, quant_type=format)

    def check(result):
        codes, state = result
        tensor = ops.FourBitTensor(
            state.quant_type, state.shape, codes, state.absmax, state.blocksize
        )
        if state.nested:
            nesting = {"nested_table": state.state2.code, "nested_scales": state.state2.absmax}
            tensor = dataclasses.replace(tensor, **nesting, nested_offset=state.offset)
        assert_quantized(tensor, x, format, block_size, nested)
        assert_same_bits(state.code, STORED_TABLES[format])

    return Case(partial(op, blocksize=block_size, compress_statistics=nested), check, A=x)


@cases_of(ops, "table_4bit")
def table(op, draw):
    format = draw.pick(*reference.TABLES)
    return Case(partial(op, format, draw.device), equals(STORED_TABLES[format]))


def weight_of(draw, kinds, rows):
    """A weight on the device, and its fp32 values."""
    kind = draw.pick(*kinds)
    is_e2m1 = kind in e2m1_reference.BLOCK_SIZES
    block_size = e2m1_reference.BLOCK_SIZES[kind] if is_e2m1 else block_size_of(draw)
    step = draw.pick(1, 32, 64) if kind in TABLE_KINDS else block_size
    shape = rows, draw.size(draw.pick(200, 1200), 1500, step)
    if is_e2m1:
        weight = e2m1_reference.random_weight(kind, shape, draw.device, global_scale=2**-5)
        return weight, e2m1_reference.decode(weight).to(draw.device)
    weight = reference.random_weight(kind, shape, block_size, "cpu")
    weight = with_each_tensor(weight, lambda tensor: tensor.to(draw.device))
    return weight, reference.dequantize(weight)


def fields_of(weight):
    return {name: dense(tensor) for name, tensor in tensors_of(weight).items()}


def with_state(weight, dtype, codes, scales, **nesting):
    """bitsandbytes' form of `weight`, from these tensors."""
    state = bitsandbytes.QuantState(
        scales, weight.shape, None, weight.block_size, weight.format, dtype
    )
    if nesting:
        state.offset = nesting["nested_offset"]
        state.state2 = bitsandbytes.QuantState(
            nesting["nested_scales"], code=nesting["nested_table"], blocksize=256
        )
    return codes, state


def dequantization(draw, kinds, call):
    (weight, values), dtype = weight_of(draw, kinds, draw.tokens(70, 700)), draw.dtype()
    out = dense(draw.maybe(poisoned(weight.shape, dtype, draw.device)), is_output=True)
    return Case(
        partial(call, weight, dtype), equals(values.to(dtype)), **fields_of(weight), out=out
    )


@cases_of(ops, "dequantize_4bit")
def dequantize(op, draw):
    def call(weight, dtype, out=None, **fields):
        return op(dataclasses.replace(weight, **fields), dtype, out=out)

    return dequantization(draw, ALL_KINDS, call)


@cases_of(bitsandbytes, "dequantize_4bit", kinds=TABLE_KINDS)
@cases_of(bitsandbytes, "dequantize_nf4", kinds=["nf4", "nf4-nested"])
@cases_of(bitsandbytes, "dequantize_fp4", kinds=["fp4", "fp4-nested"])
@cases_of(axolotl, "dequantize", kinds=TABLE_KINDS)
def dequantize_with_state(op, draw, kinds):
    def call(weight, dtype, out=None, **fields):
        return op(*with_state(weight, dtype, **fields), out=out)

    return dequantization(draw, kinds, call)


def product(draw, kinds, call):
    weight, values = weight_of(draw, kinds, draw.size(140, 1500))
    n, k = weight.shape
    x = draw.activations(*draw.leading(draw.pick(9, 130), draw.pick(300, 1500)), k)
    # With rows of a hundred, the largest weights would take a sum beyond fp16.
    x = x.clamp(-16, 16) if x.dtype == torch.float16 else x
    bias = draw.maybe(draw.gaussian(n, dtype=x.dtype))

    def check(out):
        assert out.dtype == x.dtype
        reference.assert_close_product(out, x, values, bias)

    return Case(partial(call, weight), check, x=x, bias=bias, **fields_of(weight))


@cases_of(ops, "linear_4bit")
def linear(op, draw):
    def call(weight, x, bias=None, **fields):
        return op(x, dataclasses.replace(weight, **fields), bias)

    return product(draw, ALL_KINDS, call)


@cases_of(bitsandbytes, "matmul_4bit")
def matmul_with_state(op, draw):
    def call(weight, x, bias=None, **fields):
        return op(x, *with_state(weight, x.dtype, **fields), bias=bias)

    return product(draw, TABLE_KINDS, call)
