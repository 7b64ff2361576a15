import functools

import pytest
import torch

from narrowbit import ops
from op_reference import FNUZ, FP8, is_poisoned, poisoned

X = torch.ones(4, 256)
ONE = torch.ones(1)
W = torch.ones(8, 256, dtype=torch.int8)
A = W[:4].clone()
S = torch.ones(8, 1)
IDS = torch.zeros(4, 2, dtype=torch.int32)
LONG = torch.ones(1, 131072, dtype=torch.int8)

CASES = {
    "`input` has dtype float64, but needs float16, bfloat16 or float32": lambda: (
        ops.quantize_per_token(X.double())
    ),
    "`input` has dtype torch.bool": lambda: ops.quantize_per_token(X.bool()),
    r"`input` has shape \[\], but needs at least 1": lambda: ops.quantize_per_token(ONE[0]),
    "`dtype` is torch.float8_e5m2": lambda: ops.quantize_per_token(X, torch.float8_e5m2),
    r"`smoothing` has shape \[255\], but needs to broadcast to \[4, 256\]": lambda: (
        ops.quantize_per_token(X, smoothing=X[0, 1:])
    ),
    "`smoothing` has dtype float16, but needs float32": lambda: ops.quantize_per_token(
        X, smoothing=X[0].half()
    ),
    "tensors are on cpu and meta": lambda: ops.linear(X, W.to("meta"), S.to("meta")),
    r"`expert_ids` has shape \[3, 2\], but needs \[4, 2\]": lambda: ops.quantize_topk(
        X, X, IDS[:3]
    ),
    "`expert_ids` has dtype float32": lambda: ops.quantize_topk(X, X, IDS.float()),
    r"`smoothing` has shape \[4, 8\], but needs \[experts, 256\]": lambda: ops.quantize_topk(
        X, X[:, :8], IDS
    ),
    "`order` is 'expert'": lambda: ops.quantize_topk(X, X, IDS, order="expert"),
    r"`scale` has shape \[8, 1\], but needs 1 element": lambda: ops.quantize_static(X, S),
    "needs int8 to have zero points": lambda: ops.quantize_static(
        X, ONE, FP8, zero_point=ONE.int()
    ),
    "`dtype` is torch.float8_e4m3fn, but needs to be one of torch.int8": lambda: (
        ops.quantize_per_token(X, FP8, out=(A, S[:4]))
    ),
    "`out` has length 1": lambda: ops.quantize_per_token(X, out=(A,)),
    r"`input` has shape \[1, 4, 256\], but needs 2": lambda: ops.quantize_per_token(
        X[None], out=(A[None], S[:4])
    ),
    "`min_amax` is -1": lambda: ops.quantize_per_group(X, min_amax=-1),
    "`granularity` is 'row'": lambda: ops.quantize_weight(X, granularity="row"),
    r"`input` has shape \[4, 255\], but needs a last size of 256": lambda: ops.linear(
        X[:, 1:], W, S
    ),
    "`weight` has dtype float32": lambda: ops.linear(X, W.float(), S),
    "`weight` has dtype float8_e4m3fnuz": lambda: ops.linear(X, W.view(FNUZ), S),
    r"`weight_scales` has shape \[7, 1\], but needs one element, \[8, 1\]": lambda: ops.linear(
        X, W, S[1:]
    ),
    "`weight_scales` has dtype bfloat16": lambda: ops.linear(X, W, S.bfloat16()),
    r"`bias` has shape \[4\], but needs \[8\]": lambda: ops.linear(X, W, S, X[:, 0]),
    "`input_scale` is needed for static": lambda: ops.linear(X, W, S, activations="static"),
    "and for no others": lambda: ops.linear(X, W, S, input_scale=ONE),
    "`activations` is 'tensor'": lambda: ops.linear(X, W, S, activations="tensor"),
    "needs float8_e4m3fn when scales vary": lambda: ops.linear(X, W, S, activations="group"),
    "`a` has dtype float8_e4m3fn, but needs int8": lambda: ops.scaled_matmul(
        A.view(FP8), ONE, W, S
    ),
    r"`zero_points` has shape \[3\], but needs \[4\]": lambda: ops.scaled_matmul(
        A, ONE, W, S, zero_points=IDS[:3, 0]
    ),
    "int8 sums can wrap above 131071": lambda: ops.scaled_matmul(LONG, ONE, LONG, ONE),
    r"`amax` has shape \[1\], but needs \[256\]": lambda: ops.column_amax(X, ONE),
    r"`reference` has shape \[256, 4\]": lambda: ops.squared_error(X, X.T),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_arguments_are_named(message):
    with pytest.raises(ValueError, match=message):
        CASES[message]()


def test_a_non_tensor_is_a_type_error():
    with pytest.raises(TypeError, match="`input` has type <class 'list'>"):
        ops.quantize_per_token([1.0])
    with pytest.raises(TypeError, match="`weight_scales` has type <class 'float'>"):
        ops.linear(X, W, 1.0)


def test_bad_outputs_are_refused_before_anything_is_written(device):
    x = X.to(device, copy=True)
    codes, scales = poisoned((4, 256), torch.int8, device), poisoned((8,), torch.float32, device)
    for out, message in [
        ((codes[:3], scales[:4]), r"`codes` has shape \[3, 256\], but needs \[4, 256\]"),
        ((codes[:1].expand(4, -1), scales[:4]), "`codes` has strides .* do not overlap"),
        ((codes.as_strided((4, 256), (255, 1)), scales[:4]), "do not overlap"),
        ((codes, scales), r"`scales` has shape \[8\], but needs 4 elements"),
        ((codes, scales[::2]), "`scales` has strides .* contiguous"),
        ((codes, x[0, :4]), "`scales` has memory in common with `input`"),
        ((x.view(torch.int8)[:, :256], scales[:4]), "`codes` has memory in common with `input`"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.quantize_per_token(x, out=out)
    assert is_poisoned(codes)
    assert is_poisoned(scales)


def test_an_output_may_not_lie_on_the_smoothing_vector():
    smoothing = torch.ones(256)
    with pytest.raises(ValueError, match="`scales` has memory in common with `smoothing`"):
        ops.quantize_per_token(X, smoothing=smoothing, out=(X.to(torch.int8), smoothing[:4]))


@pytest.mark.parametrize("start", [1, 255, 256, 384, 385, 512])
def test_padded_views_may_interleave_but_not_overlap(start, device):
    memory = torch.ones(5, 256, dtype=torch.float16, device=device)
    x = memory[:4, :128]  # the first 256 bytes of each 512
    codes = memory.view(torch.int8).as_strided((4, 128), (512, 1), start)
    out = codes, torch.empty(4, device=device)
    if start in (256, 384):
        assert ops.quantize_per_token(x, out=out)[0].eq(127).all()
    else:
        with pytest.raises(ValueError, match="`codes` has memory in common with `input`"):
            ops.quantize_per_token(x, out=out)
    assert x.eq(1).all()


def rotate_into(query=None, key=None, value=None, scales=None, sin=None):
    dtype = torch.float32 if scales is None else torch.float8_e4m3fn
    fresh = HEADS[0].clone(), HEADS[1].to(dtype, copy=True), HEADS[2].to(dtype, copy=True)
    out = [new if own is None else own for own, new in zip((query, key, value), fresh, strict=True)]
    ops.rotate_heads(*HEADS, sin, sin, out=tuple(out), pairing="halves", cache_scales=scales)


HEADS, SPARE = torch.zeros(3, 1, 1, 2, 16), torch.zeros(1, 1, 2, 16)
SHARED_MEMORY = {
    "`key_out` has memory in common with `value_out`": {"key": SPARE, "value": SPARE},
    "`query_out` has memory in common with `key`": {"query": HEADS[1]},
    "`value_out` has memory in common with `cos`": {"value": SPARE, "sin": SPARE[0]},
    "`cache_scales` has memory in common with `cache_scales`": {"scales": (SPARE[..., 0],) * 2},
}


@pytest.mark.parametrize("message", SHARED_MEMORY)
def test_rotated_heads_need_memory_of_their_own(message):
    with pytest.raises(ValueError, match=message):
        rotate_into(**SHARED_MEMORY[message])


def test_pairs_and_triples_are_counted():
    query, key, _ = HEADS
    rotate = functools.partial(ops.rotate_heads, query, key, None, None, None, pairing="halves")
    with pytest.raises(ValueError, match="`out` has length 2, but needs 3"):
        rotate(out=(query, key))
    with pytest.raises(ValueError, match="`norms` has length 1, but needs 2"):
        rotate(out=(query, key, None), norms=(torch.ones(16),))
    with pytest.raises(ValueError, match="`cache_scales` has length 1, but needs 2"):
        ops.decode_attention(query[0], key, key, torch.tensor([1]), cache_scales=(SPARE[..., 0],))


def test_mixed_devices(cuda):
    with pytest.raises(ValueError, match="`weight` has device cpu, but needs cuda:0 like `input`"):
        ops.linear(X.to(cuda), W, S)


def test_a_tensor_whose_storage_was_freed():
    x = X.clone()
    x.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"null data pointer|not allocated"):
        ops.quantize_per_token(x)
