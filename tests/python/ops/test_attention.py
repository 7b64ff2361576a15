"""Attention against float64, over shapes, layouts and ranges of values."""

import math
import random

import pytest
import torch

import attention_reference as reference
from attention_reference import ANCHORS, VIEWS, assert_attends, gaussian, operands
from narrowbit import ops
from op_reference import FLOATS, assert_same_bits

# Queries and keys, round the edges of every kernel's tiles.
LENGTHS = [
    (1, 1),
    (9, 9),
    (63, 65),
    (64, 64),
    (65, 63),
    (127, 129),
    (128, 128),
    (129, 127),
    (191, 193),
    (192, 192),
    (193, 191),
    (257, 256),
    (1, 300),
    (300, 1),
    (40, 777),
    (420, 100),
]


def attend(*arguments, **options):
    return ops.attention(*arguments, return_lse=True, **options)


def check(query, key, value, **options):
    result = attend(query, key, value, **options)
    assert_attends(result, query, key, value, **options)
    return result


def check_counts(query, key, value, **options):
    probe = reference.counting(query, key, value)
    reference.assert_counts(attend(*probe, **options), *probe, **options)


@pytest.mark.parametrize("causal", ANCHORS)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_lengths(backend, size, causal):
    for queries, keys in LENGTHS:
        given = operands(queries, keys, backend, size=size, heads=(2, 1))
        check(*given, causal=causal)
        check_counts(*given, causal=causal)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_head_sizes(backend, dtype):
    for size in (1, 8, 20, 32, 64, 72, 96, 128, 129, 160, 192, 255, 256):
        check(*operands(70, 150, backend, size=size, dtype=dtype))


def test_the_value_has_a_head_size_of_its_own(backend):
    for size, value_size in ((64, 128), (128, 64), (192, 128), (20, 256), (256, 3), (72, 40)):
        given = operands(70, 150, backend, size=size, value_size=value_size, batch=2)
        check(*given, causal="bottom-right")


@pytest.mark.parametrize("heads", [(1, 1), (6, 2), (6, 3), (5, 1)], ids=str)
def test_batches_and_grouped_heads(backend, heads):
    query, key, value = operands(70, 140, backend, batch=3, heads=heads)
    sizes = 4.0 ** torch.arange(3 * heads[1], device=backend).view(3, -1, 1, 1)
    check(query, key, value * sizes.to(value.dtype))


@pytest.mark.parametrize("causal", [None, "top-left"])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_more_tiles_than_the_gpu_runs_at_once(gpu_backend, size, causal):
    given = operands(700, 700, gpu_backend, size=size, batch=5, heads=(14, 2))
    first = check(*given, causal=causal)
    check_counts(*given, causal=causal)
    for _ in range(5):
        assert_same_bits(attend(*given, causal=causal), first)


def test_more_heads_than_a_grid_has_rows(gpu_backend):
    for batch, heads in ((66000, 1), (1, 66000)):
        check_counts(*operands(2, 3, gpu_backend, size=4, batch=batch, heads=(heads, heads)))


@pytest.mark.parametrize("size", [64, 128])
def test_error_on_gaussian_data(backend, size):
    given = operands(256, 2048, backend, size=size)
    out, expected = check(*given)[0], reference.exact(*given)[0]
    assert reference.cosine(out, expected) >= 0.999
    assert reference.relative_l1(out, expected) <= 0.04


@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [(torch.bfloat16, 4), (torch.float16, 60000), (torch.bfloat16, 1e12), (torch.float32, 1e12)],
    ids=str,
)
def test_each_query_fetches_the_value_of_its_own_key(backend, dtype, magnitude):
    for size in (64, 128, 256):
        _, key, value = operands(0, 333, backend, size=size, dtype=dtype)
        key, order = key.sign() * magnitude, torch.randperm(333)
        out, lse = attend(key[:, :, order], key, value)
        torch.testing.assert_close(out, value[:, :, order], rtol=0.08, atol=0.03)
        score = torch.full_like(lse, magnitude**2 * size**0.5)
        torch.testing.assert_close(lse, score, rtol=0.02, atol=0)


def test_scores_that_are_all_far_below_zero(backend):
    query, key, value = operands(70, 150, backend, dtype=torch.float16)
    query, key = torch.full_like(query, 60000), torch.full_like(key, -60000)
    for smooth_keys in (False, True):
        assert_attends(attend(query, key, value, smooth_keys=smooth_keys), query, key, value)


@pytest.mark.parametrize("direction", [1, -1])
def test_the_largest_score_moves_from_tile_to_tile(backend, direction):
    query, key, value = operands(70, 900, backend)
    query[..., 0] = 3 * direction
    key[..., 0] = torch.linspace(-6, 6, 900)
    check(query, key, value)


@pytest.mark.parametrize("scale", [0.05, -0.125, 0.0])
def test_scales(backend, scale):
    for causal in (None, "top-left"):
        check(*operands(150, 150, backend), scale=scale, causal=causal)


def test_tokens_and_channels_of_very_different_sizes(backend):
    query, key, value = operands(150, 300, backend)
    query[:, :, ::2] /= 64
    key[:, :, 128:256] /= 64
    sizes = (2.0 ** torch.randint(-60, 60, (64,))).to(value)
    out, lse = attend(query * 2**10, key / 2**10, value * sizes)
    assert_attends((out / sizes, lse), query, key, value)


def test_a_huge_query_does_not_coarsen_its_neighbours(backend):
    query, key, value = operands(70, 150, backend)
    query[:, :, 0] *= 1000
    assert_attends(ops.attention(query, key, value)[:, :, 1:], query[:, :, 1:], key, value)


@pytest.mark.parametrize("causal", ANCHORS)
def test_keys_with_a_large_offset(backend, causal):
    query, key, value = operands(150, 200, backend, batch=2, heads=(4, 2), dtype=torch.float16)
    key += 50 * gaussian(2, 2, 1, 64, dtype=key.dtype, device=backend)
    out, _ = check(query, key, value, causal=causal)
    coarse = ops.attention(query, key, value, causal=causal, smooth_keys=False)
    expected = reference.exact(query, key, value, causal=causal)[0]
    assert reference.relative_l1(coarse, expected) > 3 * reference.relative_l1(out, expected)


def test_keys_that_are_not_smoothed(backend):
    given = operands(150, 200, backend)
    assert_attends(attend(*given, smooth_keys=False), *given)


def test_a_zero_channel_of_values_gives_zero(backend):
    query, key, value = operands(77, 77, backend, dtype=torch.float16)
    value[..., 5] = 0
    assert not check(query, key, value)[0][..., 5].any()
    assert not ops.attention(query, key, torch.zeros_like(value)).any()


@pytest.mark.parametrize("constant", [100, 60000])
def test_no_partial_sum_overflows(backend, constant):
    zeros = torch.zeros(1, 1, 4096, 64, dtype=torch.float16, device=backend)
    queries = zeros[:, :, : 64 if backend == "cpu" else None]
    out = ops.attention(queries, zeros, zeros + constant)
    torch.testing.assert_close(out, queries + constant, rtol=2e-3, atol=0)


def test_one_query_against_a_cache(backend):
    query, key, value = reference.counting(*operands(1, 37, backend))
    for causal, seen in (("bottom-right", 37), ("top-left", 1)):
        out = ops.attention(query, key, value, causal=causal)
        assert out.count_nonzero(-1).flatten().tolist() == [seen, seen]


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (1001, 503)])
def test_straight_after_a_call_on_nans(backend, queries, keys):
    given = operands(queries, keys, backend)
    nans = torch.full((1, 2, -(-queries // 128) * 128, 64), math.nan).to(given[0])
    assert ops.attention(nans, nans, nans).isnan().all()
    check(*given)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_shows_and_stays_in_its_head(backend, bad):
    clean = operands(150, 150, backend)
    expected = ops.attention(*clean)
    reached = [(0, 1, 70), (0, 1, clean[0][0, 1, :, 9] > 0), (0, 1, slice(None), 9)]
    for operand, where in enumerate(reached):
        given = [tensor.clone() for tensor in clean]
        given[operand][0, 1, 70, 9] = bad
        out = ops.attention(*given)
        assert not out[where].isfinite().any(), f"operand {operand}"
        assert_same_bits(out[:, 0], expected[:, 0])


@pytest.mark.parametrize("size", [20, 128])
def test_views(backend, size):
    given = operands(70, 150, backend, size=size, batch=2, heads=(4, 2))
    for view in VIEWS.values():
        check(*map(view, given))
    check(VIEWS["NHD"](given[0]), given[1], VIEWS["misaligned"](given[2]))
    check(*(tensor[:1, :1].expand_as(tensor) for tensor in given))
    check(*gaussian(2, 150, 3, 4, size, device=backend).permute(2, 0, 3, 1, 4))


def test_the_output_is_laid_out_like_the_query(device):
    query, key, value = operands(70, 150, device, batch=2)
    assert ops.attention(query, key, value).is_contiguous()
    assert ops.attention(VIEWS["NHD"](query), key, value).transpose(1, 2).is_contiguous()
    assert ops.attention(VIEWS["channels outermost"](query), key, value).stride(-1) == 1


def test_no_keys(backend):
    for causal in ANCHORS:
        out, lse = attend(*operands(70, 0, backend), causal=causal)
        assert out.shape == (1, 2, 70, 64)
        assert not out.any()
        assert (lse == -math.inf).all()


def test_no_queries(device):
    for queries, batch in ((0, 1), (5, 0)):
        out, lse = attend(*operands(queries, 9, device, batch=batch))
        assert (out.shape, out.dtype) == ((batch, 2, queries, 64), torch.bfloat16)
        assert lse.shape == (batch, 2, queries)


def test_results_repeat_and_inputs_are_kept(backend):
    given = operands(200, 700, backend, heads=(4, 2))
    copies = tuple(tensor.clone() for tensor in given)
    out, lse = attend(*given)
    assert_same_bits(attend(*given), (out, lse))
    assert_same_bits(ops.attention(*given), out)
    assert_same_bits(given, copies)


def test_results_do_not_depend_on_the_number_of_threads():
    given, threads = operands(200, 700, "cpu", heads=(4, 2)), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = attend(*given)
        torch.set_num_threads(3)
        assert_same_bits(attend(*given), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", range(4))
def test_random_combinations(backend, seed):
    chance = random.Random(seed)

    def pick(*choices):
        return chance.choice(choices)

    for _ in range(10):
        queries, keys, size = chance.randint(1, 300), chance.randint(1, 300), chance.randint(1, 256)
        batch, key_heads = pick(1, 2), pick(1, 2)
        heads = key_heads * pick(1, 3)
        shape = {"size": size, "value_size": pick(size, 64), "heads": (heads, key_heads)}
        given = operands(queries, keys, backend, batch=batch, dtype=pick(*FLOATS), **shape)
        given = [pick(*VIEWS.values())(tensor) for tensor in given]
        options = {"causal": pick(*ANCHORS), "scale": pick(None, -0.5 / size**0.5)}
        if pick(False, True):
            sizes = [pick(1, full) for full in (batch, heads, queries)]
            options["mask"] = (torch.rand(*sizes, keys) < pick(0.02, 0.5, 0.99)).to(backend)
        check(*given, **options)
        check_counts(*given, **options)
