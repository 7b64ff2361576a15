"""Rotary embeddings, the cache and decode attention, against PyTorch in float64."""

import pytest
import torch
from torch.nn import functional

from attention_reference import rotated
from narrowbit import ops
from op_reference import FLOATS, FP8, assert_rounded_once, assert_same_bits

each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
HEADS = [(1, 1, 16), (9, 3, 64), (14, 2, 80), (32, 8, 128), (3, 3, 256)]
each_head_shape = pytest.mark.parametrize(("heads", "key_heads", "size"), HEADS)


def projected(heads, key_heads, size, dtype, device, tokens=5):
    """Slices of one merged product."""
    merged = torch.randn(2, tokens, heads + 2 * key_heads, size, device=device).to(dtype)
    return merged.transpose(1, 2).split([heads, key_heads, key_heads], 1)


def position(value, device):
    return torch.tensor([value], device=device)


@each_dtype
@each_head_shape
@pytest.mark.parametrize("pairing", ["halves", "neighbours"])
def test_rotation_in_place_after_a_norm(backend, dtype, heads, key_heads, size, pairing):
    check_rotation_in_place(backend, dtype, heads, key_heads, size, pairing, tokens=5)


@each_head_shape
@pytest.mark.parametrize("pairing", ["halves", "neighbours"])
def test_many_tokens_share_their_angles_among_heads(cuda, heads, key_heads, size, pairing):
    check_rotation_in_place(cuda, torch.bfloat16, heads, key_heads, size, pairing, tokens=301)
    parts = projected(heads, key_heads, size, torch.float16, cuda, tokens=301)
    cos, sin = torch.randn(2, 2, 301, size, device=cuda).half()
    query = torch.empty_like(parts[0])
    guarded = torch.full((2, 2, key_heads + 1, 310, size), 7.0, device=cuda).half()
    cache = guarded[:, :, :-1, :300]
    out, start = (query, *cache), position(2, cuda)
    ops.rotate_heads(*parts, cos, sin, out=out, pairing=pairing, start=start)
    exact = [rotated(x.double(), cos, sin, pairing) for x in parts[:2]]
    assert_rounded_once(query, exact[0])
    assert_rounded_once(cache[0, :, :, 2:], exact[1][:, :, :298])
    assert_same_bits(cache[1, :, :, 2:], parts[2][:, :, :298])
    cache[..., 2:, :] = 7
    assert (guarded == 7).all()


def check_rotation_in_place(backend, dtype, heads, key_heads, size, pairing, tokens):
    query, key, value = projected(heads, key_heads, size, dtype, backend, tokens)
    cos, sin = torch.randn(2, 1, tokens, size, device=backend)
    norms = tuple(torch.randn(2, size, device=backend).bfloat16())
    exact = [
        rotated(functional.rms_norm(x.double(), [size], weight.double(), 1e-3), cos, sin, pairing)
        for x, weight in zip((query, key), norms, strict=True)
    ]
    untouched = value.clone()
    options = {"out": (query, key, None), "pairing": pairing, "norms": norms, "eps": 1e-3}
    ops.rotate_heads(query, key, None, cos, sin, **options)
    assert_rounded_once(query, exact[0])
    assert_rounded_once(key, exact[1])
    assert_same_bits(value, untouched)


@each_head_shape
@pytest.mark.parametrize(("start", "kept"), [(0, 5), (3, 5), (6, 2), (8, 0), (2**40, 0)])
def test_writes_to_the_cache_and_never_past_it(backend, heads, key_heads, size, start, kept):
    parts = projected(heads, key_heads, size, torch.float16, backend)
    cos, sin = torch.randn(2, 2, 5, size, device=backend).half()
    guarded = torch.full((2, 2, key_heads, 16, size), 7.0, device=backend).half()
    codes = torch.zeros_like(guarded, dtype=torch.uint8).view(FP8)
    scales = torch.zeros(guarded.shape[:-1], device=backend)
    query = torch.empty_like(parts[0])
    options = {"pairing": "halves", "start": position(start, backend)}
    ops.rotate_heads(*parts, cos, sin, out=(query, *guarded[..., :8, :]), **options)
    options |= {"out": (query, *codes[..., :8, :]), "cache_scales": tuple(scales[..., :8])}
    ops.rotate_heads(*parts, cos, sin, **options)

    written = slice(start, start + kept)
    exact = [rotated(x.double(), cos, sin, "halves") for x in parts[:2]]
    assert_rounded_once(query, exact[0])
    assert_rounded_once(guarded[0, ..., written, :], exact[1][:, :, :kept])
    assert_same_bits(guarded[1, ..., written, :], parts[2][:, :, :kept])
    expected = ops.quantize_per_token(guarded[..., written, :], FP8)
    assert_same_bits((codes[..., written, :], scales[..., written, None]), expected)
    guarded[..., written, :], scales[..., written] = 7, 0
    assert (guarded == 7).all()
    assert not scales.any()


def test_without_tables_heads_are_copied(backend):
    parts = projected(4, 2, 32, torch.bfloat16, backend)
    out = tuple(part.new_empty(part.shape) for part in parts)
    ops.rotate_heads(*parts, None, None, out=out, pairing="halves")
    assert_same_bits(out, parts)


def exact_attention(query, keys, values, shown, scale=None):
    out = functional.scaled_dot_product_attention(
        query[:, :, None].double().cpu(),
        keys.double().cpu(),
        values.double().cpu(),
        shown[:, None, None].cpu(),
        scale=scale,
        enable_gqa=True,
    )
    return out.flatten(1).to(query.device)


@each_dtype
@each_head_shape
@pytest.mark.parametrize("length", [1, 37, 1100])
def test_attention_sees_the_first_keys(backend, dtype, heads, key_heads, size, length):
    query = projected(heads, key_heads, size, dtype, backend)[0][:, :, 0] * 2
    keys, values = torch.randn(2, 2, key_heads, length + 70, size, device=backend).to(dtype)
    shown = (torch.arange(length + 70) < length).expand(2, -1)
    exact = exact_attention(query, keys, values, shown)
    keys[:, :, length:] = values[:, :, length:] = torch.nan
    operands = query, keys, values, position(length, backend)
    out = ops.decode_attention(*operands).values
    assert_rounded_once(out, exact)
    for to in (torch.int8, FP8):
        found = ops.decode_attention(*operands, quantize=to)
        assert_same_bits(tuple(found), ops.quantize_per_token(out, to))


@each_head_shape
@pytest.mark.parametrize("window", [None, 1, 130])
def test_an_fp8_cache_with_a_mask_and_a_window(backend, heads, key_heads, size, window):
    query = torch.randn(3, heads, size, device=backend).bfloat16()
    floats = torch.randn(2, 3, 400, key_heads, size, device=backend).transpose(2, 3)
    codes, scales = ops.quantize_per_token(floats, FP8)
    mask = torch.rand(3, 400, device=backend) < 0.7
    mask[0, :200], mask[:, 332] = False, True
    places = torch.arange(400, device=backend)
    shown = mask & (places < 333) & (places >= 333 - (window or 333))
    exact = exact_attention(query, *(codes.double() * scales), shown, 0.3)
    scales.masked_fill_(~shown[:, None, :, None], torch.nan)
    options = {"mask": mask, "window": window, "cache_scales": tuple(scales[..., 0]), "scale": 0.3}
    out = ops.decode_attention(query, *codes, position(333, backend), **options)
    assert_rounded_once(out.values, exact)


def test_nothing_seen_gives_0_and_a_wrong_length_nan(backend):
    query, keys = torch.randn(2, 2, 16, device=backend), torch.randn(2, 1, 9, 16, device=backend)

    def attend(length, **options):
        return ops.decode_attention(query, keys, keys, position(length, backend), **options).values

    assert not attend(0).any()
    assert not attend(9, mask=torch.zeros(2, 9, dtype=torch.bool, device=backend)).any()
    assert attend(10).isnan().all()
    assert attend(-1).isnan().all()
    keys[1, 0, 4, 3] = torch.nan
    assert attend(9).isnan().all(1).tolist() == [False, True]


def test_one_graph_serves_every_step(cuda):
    parts = projected(8, 2, 64, torch.bfloat16, cuda, tokens=1)
    cache = torch.zeros(2, 2, 2, 300, 64, dtype=torch.bfloat16, device=cuda)
    start = position(0, cuda)

    def step():
        ops.rotate_heads(*parts, None, None, out=(parts[0].clone(), *cache), **options)
        return ops.decode_attention(parts[0][:, :, 0], *cache, start.add_(1)).values

    options = {"pairing": "halves", "start": start}
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    for _ in range(199):
        for part in parts:
            part.normal_()
        graph.replay()
    shown = (torch.arange(300) < 200).expand(2, -1)
    assert_rounded_once(out, exact_attention(parts[0][:, :, 0], *cache, shown))
    assert_same_bits(cache[1, :, :, 199], parts[2][:, :, 0])


Q, K, ONE = torch.zeros(1, 4, 2, 16), torch.zeros(1, 2, 2, 16), torch.tensor([1])


def rotate(query=Q, key=K, tables=(None, None), out=None, **options):
    out = out or (query.clone(), key.clone(), None)
    ops.rotate_heads(query, key, None, *tables, out=out, pairing="halves", **options)


ERRORS = {
    "a multiple of 16 channels": lambda: rotate(Q[..., :8], K[..., :8]),
    "`key` has dtype float16": lambda: rotate(key=K.half()),
    "`cos` has shape": lambda: rotate(tables=(torch.zeros(3, 16),) * 2),
    "`cos` needs `sin`": lambda: rotate(tables=(torch.zeros(2, 16), None)),
    "at least 2 tokens": lambda: rotate(out=(Q.clone(), K[:, :, :1].clone(), None)),
    "memory in common with `key`": lambda: rotate(out=(Q.clone(), K, None), start=ONE),
    "`value` and its output": lambda: rotate(out=(Q.clone(), K.clone(), K.clone())),
    "`start` has dtype int32": lambda: rotate(start=ONE.int()),
    "keys' 2 heads": lambda: ops.decode_attention(Q[:, :3, 0], K, K, ONE),
    "`keys` has dtype float8_e4m3fn": lambda: ops.decode_attention(
        Q[:, :, 0], *[K.to(FP8)] * 2, ONE
    ),
    "`mask` has shape": lambda: ops.decode_attention(Q[:, :, 0], K, K, ONE, mask=ONE.bool()),
    "`window` is 0": lambda: ops.decode_attention(Q[:, :, 0], K, K, ONE, window=0),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_arguments(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()
