"""Attention and the quantizers of its operands, also in SageAttention's interface."""

from functools import partial

import torch

import attention_reference as reference
from attention_reference import ANCHORS, HALVES, assert_attends, in_layout
from narrowbit import ops
from narrowbit.compat import sageattention
from op_cases.case import Case, cases_of, dense
from op_reference import assert_same_bits

GROUP_SIZES = (16, 32, 64, 128)


def operands_of(draw, batch):
    key_heads, dtype, size = draw.size(2), draw.dtype(), max(draw.size(256), 8)
    queries, keys = draw.tokens(140, 900), draw.size(270, 1300)
    return (
        draw.gaussian(batch, key_heads * draw.size(3), queries, size, dtype=dtype),
        draw.gaussian(batch, key_heads, keys, size, dtype=dtype),
        draw.gaussian(batch, key_heads, keys, draw.pick(size, size, 40, 128), dtype=dtype),
    )


def softmax_of(draw, query, anchors=ANCHORS):
    return {"causal": draw.pick(*anchors), "scale": draw.maybe(-0.5 / query.shape[-1] ** 0.5)}


def mask_for(draw, query, key):
    shape = [draw.pick(1, size, size) for size in (*query.shape[:3], key.shape[2])]
    shape = shape[draw.pick(0, 0, 1, 2) :]
    return draw.pick(None, None, draw.flags(*shape), draw.gaussian(*shape, dtype=query.dtype))


@cases_of(ops, "attention")
def attention(op, draw):
    query, key, value = operands_of(draw, draw.size(2))
    operands = {"query": query, "key": key, "value": value, "mask": mask_for(draw, query, key)}
    options = softmax_of(draw, query)
    call = partial(
        op, **options, smooth_keys=draw.pick(True, False), return_lse=draw.pick(True, False)
    )
    return Case(call, partial(assert_attends, **operands, **options), **operands)


@cases_of(sageattention, "sageattn")
def sageattn(op, draw):
    query, key, value = operands = operands_of(draw, draw.size(2))
    mask, layout = mask_for(draw, query, key), draw.pick("HND", "NHD")
    options = softmax_of(draw, query, (None, "top-left"))

    def check(out):
        assert_attends(in_layout(out, layout), *operands, mask, **options)

    call = partial(
        op, tensor_layout=layout, is_causal=bool(options["causal"]), sm_scale=options["scale"]
    )
    q, k, v = (in_layout(tensor, layout) for tensor in (query, key, value))
    return Case(call, check, q=q, k=k, v=v, attn_mask=mask)


def packed(draw, anchors):
    """The operands, the starts of their sequences, the softmax's options and the check."""
    operands, sequences = operands_of(draw, 1), draw.size(6)
    options = softmax_of(draw, operands[0], anchors)
    dtype = draw.pick(torch.int32, torch.int64)
    starts = [
        draw.integers(0, tensor.shape[2] + 1, sequences + 1, dtype=dtype).sort().values
        for tensor in operands[:2]
    ]

    def check(result):
        out, *lse = result if isinstance(result, tuple) else (result,)
        mask = reference.packed_mask(operands, *starts, options["causal"])
        out = out.transpose(0, 1)[None]
        assert_attends((out, lse[0][None]) if lse else out, *operands, mask, scale=options["scale"])

    return [tensor[0].transpose(0, 1) for tensor in operands], map(dense, starts), options, check


@cases_of(ops, "packed_attention")
def packed_attention(op, draw):
    (query, key, value), (first, second), options, check = packed(draw, ANCHORS)
    call = partial(op, **options, return_lse=draw.pick(True, False))
    return Case(
        call, check, query=query, key=key, value=value, query_starts=first, key_starts=second
    )


@cases_of(sageattention, "sageattn_varlen")
def sageattn_varlen(op, draw):
    (q, k, v), (first, second), options, check = packed(draw, (None, "top-left"))
    most = {"max_seqlen_q": 900, "max_seqlen_k": 1300}
    call = partial(op, **most, is_causal=bool(options["causal"]), sm_scale=options["scale"])
    return Case(call, check, q=q, k=k, v=v, cu_seqlens_q=first, cu_seqlens_k=second)


def heads_of(draw):
    """Values in HND order, and the layout to give them in."""
    shape = draw.size(2), draw.size(3), draw.tokens(200, 1500), draw.size(256)
    return draw.activations(*shape, dtype=draw.pick(*HALVES)), draw.pick("HND", "NHD")


def mean_for(draw, x):
    return draw.maybe(draw.gaussian(*x.shape[:2], x.shape[3], dtype=x.dtype))


def assert_groups(codes, scales, layout, *arguments, **options):
    expected = reference.token_groups(*arguments, **options)
    assert_same_bits((in_layout(codes, layout), scales), expected)


@cases_of(ops, "quantize_token_groups")
def token_groups(op, draw):
    (x, layout), group = heads_of(draw), draw.pick(*GROUP_SIZES)
    mean = mean_for(draw, x)
    options = {
        "pad_to": draw.maybe(group * 2),
        "factor": draw.pick(1.0, -0.3) if mean is None else 1.0,
    }

    def check(result):
        assert_groups(*result, layout, x, group, mean, **options)

    call = partial(op, group_size=group, layout=layout, **options)
    return Case(call, check, input=in_layout(x, layout), mean=mean)


@cases_of(sageattention, "per_block_int8", by_warp=False)
@cases_of(sageattention, "per_warp_int8", by_warp=True)
def queries_and_keys(op, draw, by_warp):
    q, layout = heads_of(draw)
    k = draw.activations(len(q), draw.size(3), draw.size(200), q.shape[3], dtype=q.dtype)
    mean, group, key_group = mean_for(draw, k), draw.pick(*GROUP_SIZES), draw.pick(*GROUP_SIZES)
    call = partial(op, BLKK=key_group, tensor_layout=layout)
    call = partial(call, WARPQ=group) if by_warp else partial(call, BLKQ=group, sm_scale=0.3)
    options = {"pad_to": 128} if by_warp else {"factor": 0.3 * 1.44269504}

    def check(result):
        assert_groups(*result[:2], layout, q, group, **options)
        assert_groups(*result[2:], layout, k, key_group, mean)

    return Case(call, check, q=in_layout(q, layout), k=in_layout(k, layout), km=mean)


@cases_of(ops, "subtract_mean", layout_name="layout")
@cases_of(sageattention, "sub_mean", layout_name="tensor_layout")
def subtract_mean(op, draw, layout_name):
    v, layout = heads_of(draw)

    def check(result):
        smoothed, mean = result
        reference.assert_mean(mean, v)
        assert_same_bits(in_layout(smoothed, layout), reference.less_mean(v, mean))

    return Case(lambda v: op(v, **{layout_name: layout}), check, v=in_layout(v, layout))


@cases_of(ops, "quantize_channels", keywords=("layout", "max_code", "smooth"))
@cases_of(sageattention, "per_channel_fp8", keywords=("tensor_layout", "scale_max", "smooth_v"))
def channels(op, draw, keywords):
    (v, layout), max_code, smooth = heads_of(draw), draw.pick(448.0, 2.25), draw.pick(True, False)
    options = dict(zip(keywords, (layout, max_code, smooth), strict=True))

    def check(result):
        codes, scales, means = result
        assert (means is not None) == smooth
        if smooth:
            reference.assert_mean(means, v)
        assert_same_bits((in_layout(codes, layout), scales), reference.channels(v, means, max_code))

    return Case(lambda v: op(v, **options), check, v=in_layout(v, layout))
