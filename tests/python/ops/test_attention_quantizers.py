"""The quantizers of attention's operands, bit for bit."""

import math

import pytest
import torch

import attention_reference as reference
from attention_reference import HALVES, VIEWS, gaussian, in_layout
from narrowbit import ops
from op_reference import FP8, activations, assert_same_bits

# Tokens and channels.
SHAPES = [
    (1, 64),
    (15, 1),
    (77, 20),
    (64, 64),
    (130, 72),
    (129, 128),
    (193, 160),
    (65, 256),
    (33, 255),
    (1100, 128),
]
each_form = pytest.mark.parametrize(
    ("dtype", "layout"), [(dtype, layout) for dtype in HALVES for layout in ("HND", "NHD")], ids=str
)


def offset_channels(tokens, size, dtype=torch.bfloat16, device="cpu"):
    """Each channel has a mean and a spread of its own."""
    spreads, means = torch.randn(2, 2, 3, 1, size)
    return (torch.randn(2, 3, tokens, size) * spreads.exp() + 3 * means).to(dtype).to(device)


def stored(x, layout):
    return in_layout(x, layout).contiguous()


def check_groups(x, group, layout="HND", **options):
    codes, scales = ops.quantize_token_groups(x, group, layout=layout, **options)
    expected = reference.token_groups(in_layout(x, layout), group, **options)
    assert_same_bits((in_layout(codes, layout), scales), expected)
    assert codes.is_contiguous()
    assert scales.is_contiguous()
    return codes, scales


def check_subtraction(v, layout="HND"):
    smoothed, mean = ops.subtract_mean(v, layout=layout)
    assert mean.dtype == v.dtype
    reference.assert_mean(mean, in_layout(v, layout))
    assert_same_bits(in_layout(smoothed, layout), reference.less_mean(in_layout(v, layout), mean))
    assert smoothed.is_contiguous()
    return smoothed, mean


def check_channels(v, layout="HND", smooth=True, max_code=448.0):
    codes, scales, means = ops.quantize_channels(v, max_code=max_code, smooth=smooth, layout=layout)
    if smooth:
        assert means.dtype == torch.float32
        reference.assert_mean(means, in_layout(v, layout))
    else:
        assert means is None
    expected = reference.channels(in_layout(v, layout), means, max_code)
    assert_same_bits((in_layout(codes, layout), scales), expected)
    assert codes.is_contiguous()
    return codes, scales, means


def check_all(x, layout="HND"):
    mean = in_layout(x, layout)[:, :, 0]
    check_groups(x, 64, layout, mean=mean)
    check_groups(x, 32, layout, pad_to=128)
    check_subtraction(x, layout)
    check_channels(x, layout)
    check_channels(x, layout, smooth=False)


@each_form
def test_token_groups(backend, dtype, layout):
    for tokens, size in SHAPES:
        x = stored(activations(2, 3, tokens, size, dtype=dtype, device=backend), layout)
        mean = gaussian(2, 3, size, dtype=dtype, device=backend)
        check_groups(x, 128, layout, factor=size**-0.5 * 1.44269504)
        check_groups(x, 64, layout, mean=mean)
        check_groups(x, 32, layout, pad_to=128)
        check_groups(x, 16, layout, pad_to=64, factor=-0.3)


@each_form
def test_mean_subtraction(backend, dtype, layout):
    for tokens, size in SHAPES:
        check_subtraction(stored(offset_channels(tokens, size, dtype, backend), layout), layout)


@each_form
def test_channels(backend, dtype, layout):
    for tokens, size in SHAPES:
        v = stored(offset_channels(tokens, size, dtype, backend), layout)
        check_channels(v, layout)
        check_channels(v, layout, smooth=False, max_code=2.25 if tokens % 2 else 448.0)


def test_one_long_head(backend):
    check_all(gaussian(1, 1, 20011, 64, dtype=torch.float16, device=backend) + 5)


def test_more_heads_than_a_grid_has_rows(cuda):
    check_all(gaussian(2, 33000, 2, 2, device=cuda))
    check_all(gaussian(66000, 1, 2, 2, device=cuda))


@pytest.mark.parametrize("size", [20, 128])
def test_views(backend, size):
    x = offset_channels(77, size, device=backend)
    for view in VIEWS.values():
        check_all(view(x))
    check_all(x[:1, :1].expand(2, 3, -1, -1))


def test_codes_round_to_even(backend):
    x = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5, 0.6, -126.5], device=backend).half()
    codes, scales = ops.quantize_token_groups(x.view(1, 1, 1, 8), 64)
    assert codes.flatten().tolist() == [127, 0, 2, 2, 0, -2, 1, -126]
    assert scales.item() == 1


def test_zero_groups_and_groups_past_the_end(backend):
    x = gaussian(1, 1, 130, 64, device=backend)
    x[:, :, 32:64] = 0
    codes, scales = check_groups(x, 32, pad_to=128)
    assert not codes[:, :, 32:64].any()
    assert (scales.flatten() < 1e-9).tolist() == [False, True, *[False] * 3, *[True] * 3]
    assert scales.min().item() == pytest.approx(1e-7 / 127, rel=1e-6, abs=0)


def test_tokens_are_shuffled_and_padded_with_zeros(backend):
    v = torch.arange(1, 20, device=backend).clamp(max=16).half().view(1, 1, 19, 1)
    codes, scales, _ = ops.quantize_channels(v, max_code=16.0, smooth=False)
    first_run = [1, 2, 9, 10, 3, 4, 11, 12, 5, 6, 13, 14, 7, 8, 15, 16]
    assert codes.float().flatten().tolist() == [*first_run, 16, 16, 0, 0, 16, *[0] * 43]
    assert scales.item() == 1


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_zero_and_constant_channels(backend, dtype):
    v = gaussian(1, 2, 77, 64, dtype=dtype, device=backend)
    v[..., 5], v[..., 6] = 0, -3
    for smooth, flat in ((False, [5]), (True, [5, 6])):
        codes, scales, _ = check_channels(v, smooth=smooth)
        assert not codes.view(torch.uint8)[:, :, flat].any()
        assert not scales[:, :, flat].any()
    assert not check_subtraction(v)[0][..., 5:7].any()


@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [(torch.float16, 1e-6), (torch.float16, 6e4), (torch.bfloat16, 1e-37), (torch.bfloat16, 1e30)],
    ids=str,
)
def test_the_ends_of_the_range(backend, dtype, magnitude):
    check_all(((torch.rand(1, 2, 77, 64) * 2 - 1) * magnitude).to(dtype).to(backend))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_value_spoils_its_own_group_alone(backend, bad):
    clean = offset_channels(200, 72, device=backend)
    x = clean.clone()
    x[1, 2, 70, 9] = bad

    (codes, scales), expected = ops.quantize_token_groups(x, 64), check_groups(clean, 64)
    assert not scales[1, 2, 1].isfinite()
    codes[1, 2, 64:128], scales[1, 2, 1] = expected[0][1, 2, 64:128], expected[1][1, 2, 1]
    assert_same_bits((codes, scales), expected)

    (smoothed, mean), expected = ops.subtract_mean(x), check_subtraction(clean)
    assert not mean[1, 2, 9].isfinite()
    smoothed[1, 2, :, 9], mean[1, 2, 9] = expected[0][1, 2, :, 9], expected[1][1, 2, 9]
    assert_same_bits((smoothed, mean), expected)

    for smooth in (False, True):
        codes, scales, _ = ops.quantize_channels(x, smooth=smooth)
        expected = check_channels(clean, smooth=smooth)[:2]
        assert not scales[1, 2, 9].isfinite()
        codes[1, 2, 9], scales[1, 2, 9] = expected[0][1, 2, 9], expected[1][1, 2, 9]
        assert_same_bits((codes, scales), expected)


@pytest.mark.parametrize("shape", [(0, 2, 5, 8), (2, 0, 5, 8), (1, 2, 0, 8)], ids=str)
def test_empty_input(device, shape):
    batch, heads, tokens, size = shape
    x = gaussian(*shape, device=device)
    codes, scales = ops.quantize_token_groups(x, 64)
    assert (codes.shape, codes.dtype) == (shape, torch.int8)
    assert scales.shape == (batch, heads, min(tokens, 1))
    smoothed, mean = ops.subtract_mean(x)
    assert (smoothed.shape, smoothed.dtype) == (shape, torch.float16)
    codes, scales, means = ops.quantize_channels(x)
    assert (codes.shape, codes.dtype) == ((batch, heads, size, 64 * min(tokens, 1)), FP8)
    for statistic in (mean, scales, means):
        assert statistic.shape == (batch, heads, size)
        assert not statistic.any()
