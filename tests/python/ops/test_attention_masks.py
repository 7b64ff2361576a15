"""Boolean and additive masks, and the keys that they hide."""

import itertools
import math

import pytest
import torch

import attention_reference as reference
from attention_reference import ANCHORS, assert_attends, gaussian, operands
from narrowbit import ops
from op_reference import FLOATS, assert_same_bits

FULL = (2, 4, 70, 150)  # batch, query heads, queries, keys
BROADCAST_FORMS = [*itertools.product(*((1, size) for size in FULL)), FULL[1:], FULL[2:], FULL[3:]]
each_kind = pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16], ids=str)


def as_mask(visible, kind, device, hidden=-math.inf):
    if kind == torch.bool:
        return visible.to(device)
    return torch.zeros(visible.shape, dtype=kind).masked_fill(~visible, hidden).to(device)


def check(query, key, value, mask, **options):
    result = ops.attention(query, key, value, mask, return_lse=True, **options)
    assert_attends(result, query, key, value, mask, **options)
    return result


def check_with_counts(query, key, value, mask, **options):
    probe = reference.counting(query, key, value)
    result = ops.attention(*probe, mask, return_lse=True, **options)
    reference.assert_counts(result, *probe, mask, **options)
    return check(query, key, value, mask, **options)


def full_operands(device, **options):
    return operands(*FULL[2:], device, batch=2, heads=(4, 2), **options)


@each_kind
def test_each_broadcast_form(backend, kind):
    given = full_operands(backend)
    for shape in BROADCAST_FORMS:
        check_with_counts(*given, as_mask(torch.rand(shape) < 0.6, kind, backend))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_bias_is_added_after_the_scale(backend, dtype):
    for size, scale in ((64, None), (128, -0.05), (256, 0.0)):
        given = full_operands(backend, dtype=dtype, size=size)
        for shape, kind in ((FULL, dtype), ((2, 1, 1, 150), dtype), ((4, 70, 1), torch.float32)):
            check(*given, 2 * gaussian(*shape, dtype=kind, device=backend), scale=scale)


@each_kind
def test_strided_masks(backend, kind):
    given = full_operands(backend)
    mask = as_mask(torch.rand(FULL) < 0.6, kind, backend)
    for view in reference.VIEWS.values():
        check_with_counts(*given, view(mask))
    check_with_counts(*given, mask[:, :1, :1].expand(FULL))


@each_kind
@pytest.mark.parametrize("size", [64, 128, 256])
def test_masks_that_empty_or_fill_whole_tiles(backend, kind, size):
    given = operands(400, 528, backend, size=size, heads=(1, 1))
    rows, columns = torch.arange(400)[:, None] + 128, torch.arange(528)
    for visible in (
        (columns <= rows) & (columns > rows - 100),
        rows // 128 == columns // 128,
        (columns < 10) | (columns >= 520),
        (rows != 300) | (columns != 257),
        (rows == 300) & (columns == 257),
    ):
        check_with_counts(*given, as_mask(visible, kind, backend))


@each_kind
@pytest.mark.parametrize("causal", ANCHORS[1:])
def test_a_mask_with_causal(backend, kind, causal):
    for queries, keys in ((200, 200), (70, 300), (300, 70)):
        given = operands(queries, keys, backend, batch=2)
        left_padding = torch.arange(keys) >= torch.tensor([0, keys * 2 // 3]).view(2, 1, 1, 1)
        for visible in (left_padding, torch.rand(queries, keys) < 0.6):
            check_with_counts(*given, as_mask(visible, kind, backend), causal=causal)


@each_kind
def test_ten_keys_with_the_last_four_hidden(backend, kind):
    query, key, value = operands(10, 10, backend)
    out = ops.attention(query, key, value, as_mask(torch.arange(10) < 6, kind, backend))
    assert_attends(out, query, key[:, :, :6], value[:, :, :6])


@each_kind
def test_a_query_that_sees_no_key_gets_zero(backend, kind):
    visible = torch.rand(FULL) < 0.6
    visible[0, :, [0, 37, 69]] = visible[1, 2:] = False
    out, lse = check(*full_operands(backend), as_mask(visible, kind, backend))
    empty = ~visible.any(-1).to(backend)
    assert not out[empty].any()
    assert (lse[empty] == -math.inf).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_lowest_finite_bias(backend, dtype):
    """It hides a key beside any other, but a row that has it everywhere is not empty."""
    given = full_operands(backend, dtype=dtype)
    visible = torch.rand(FULL) < 0.6
    visible[..., :20] = visible[0, :, :30, :140] = False
    visible[..., 149] = True
    check(*given, as_mask(visible, dtype, backend, torch.finfo(dtype).min))
    visible[0, :, 5] = visible[1] = False
    mask = as_mask(visible, dtype, backend, torch.finfo(dtype).min)
    assert_attends(ops.attention(*given, mask), *given, mask)


@each_kind
@pytest.mark.parametrize("garbage", [1e30, math.inf, math.nan])
def test_hidden_keys_may_hold_anything(backend, kind, garbage):
    query, key, value = full_operands(backend)
    key += 20
    used = torch.rand(2, 1, 1, 150) < 0.8
    used[0, ..., 100:] = used[1, ..., :45] = False
    dirty = [tensor.where(used.mT.to(backend), garbage) for tensor in (key, value)]
    for visible in (used, used & (torch.rand(FULL) < 0.6)):
        mask = as_mask(visible, kind, backend)
        expected = check(query, key, value, mask)
        assert_same_bits(ops.attention(query, *dirty, mask, return_lse=True), expected)


@pytest.mark.parametrize("garbage", [1e30, math.nan])
def test_keys_past_the_last_causal_query_may_hold_anything(backend, garbage):
    query, key, value = full_operands(backend)
    key += 20
    for mask in (None, (torch.rand(FULL) < 0.6).to(backend)):
        expected = check(query, key, value, mask, causal="top-left")
        dirty = key.clone(), value.clone()
        dirty[0][:, :, 70:] = dirty[1][:, :, 70:] = garbage
        result = ops.attention(query, *dirty, mask, causal="top-left", return_lse=True)
        assert_same_bits(result, expected)


def test_huge_keys_under_the_lowest_bias_do_not_coarsen_the_rest(backend):
    query, key, value = full_operands(backend)
    key[:, :, 100:] *= 1e4
    lowest = torch.finfo(key.dtype).min
    check(query, key, value, as_mask(torch.arange(150) < 100, key.dtype, backend, lowest))


def test_a_nan_in_the_mask_shows_in_its_row(backend):
    mask = gaussian(70, 150, device=backend)
    mask[9, 140] = math.nan
    out = ops.attention(*full_operands(backend), mask)
    assert out[:, :, 9].isnan().all()
    assert out.isnan().sum() == out[:, :, 9].numel()
