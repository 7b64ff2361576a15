"""Inputs that have broken other libraries, through each operation that they could break."""

import pytest
import torch

from narrowbit import ops
from narrowbit.compat import aiter, sageattention
from op_reference import FP8, assert_same_bits


def ones(x, *shape):
    return torch.ones(shape, device=x.device)


def first_expert(x):
    return torch.zeros(len(x), 1, dtype=torch.int32, device=x.device)


def written(function, x, code):
    codes, scales = torch.empty_like(x, dtype=code), ones(x, len(x), 1)
    function(codes, scales)
    return codes, scales


def through_a_prefix(x, code):
    return ops.activate(torch.zeros_like(x), "silu", prefix=x, quantize=code)


def through_a_shift(x, code):
    return ops.normalize(torch.zeros_like(x), "rms", 1e-6, shift=x, quantize=code)[1]


def through_a_bias(x, code):
    """The product is zero, and SiLU leaves a gate of 32 as it is."""
    a, weight = (ops.quantize_per_token(0 * ones(x, rows, 16), code) for rows in (1, 32))
    bias = torch.cat([32 * ones(x, 16), x[0].float() / 32])
    return ops.gated_matmul(*a, *weight, bias, out_dtype=torch.float32, quantize=code)


def through_one_key(x, code):
    cache = x[:, None, None]
    return ops.decode_attention(x[:, None], cache, cache, ones(x, 1).long(), quantize=code)


def through_the_cache(x, code):
    heads = x[:, None, None]
    codes, scales = (
        torch.empty(2, *heads.shape, dtype=code, device=x.device),
        ones(x, 2, len(x), 1, 1),
    )
    options = {"out": (torch.empty_like(heads), *codes), "cache_scales": tuple(scales)}
    ops.rotate_heads(heads, heads, heads, None, None, pairing="halves", **options)
    return codes[1], scales[1]


# Each turns a [1, 16] row into codes and one scale.
QUANTIZERS = {
    "per token": ops.quantize_per_token,
    "per group": ops.quantize_per_group,
    "per tensor": lambda x, code: ops.quantize_weight(x, code, "tensor"),
    "per block": lambda x, code: ops.quantize_weight(x, code, "block"),
    "topk": lambda x, code: ops.quantize_topk(x, ones(x, 1, 16), first_expert(x), code),
    "activate": through_a_prefix,
    "gated_matmul": through_a_bias,
    "normalize": through_a_shift,
    "decode_attention": through_one_key,
    "pertoken_quant": lambda x, code: aiter.pertoken_quant(x, quant_dtype=code),
    "smoothquant_fwd": lambda x, code: written(
        lambda out, scales: aiter.smoothquant_fwd(out, x, ones(x, 16), scales), x, code
    ),
    "moe_smoothquant_fwd": lambda x, code: written(
        lambda out, scales: aiter.moe_smoothquant_fwd(
            out, x, ones(x, 1, 16), first_expert(x), scales
        ),
        x,
        code,
    ),
    "smooth_per_token_scaled_quant": lambda x, code: written(
        lambda out, scales: aiter.smooth_per_token_scaled_quant(out, x, scales, ones(x, 16)),
        x,
        code,
    ),
}
FP8_QUANTIZERS = QUANTIZERS | {"rotate_heads": through_the_cache}


def quantize_four_values(quantize, values, dtype, code, device):
    codes, scale = quantize(torch.tensor([values * 4], dtype=dtype, device=device), code)
    return codes.float().flatten()[:4].tolist(), scale.item()


@pytest.mark.parametrize("name", QUANTIZERS)
def test_int8_codes_round_to_nearest(backend, name):
    row = [127, 0.6, -0.6, 1.4]
    found = quantize_four_values(QUANTIZERS[name], row, torch.float32, torch.int8, backend)
    assert found == ([127, 1, -1, 1], 1)


@pytest.mark.parametrize("name", FP8_QUANTIZERS)
def test_a_scale_whose_reciprocal_exceeds_fp16(backend, name):
    row = [0, 0, 0.001, -0.001]
    found = quantize_four_values(FP8_QUANTIZERS[name], row, torch.float16, FP8, backend)
    assert found == ([0, 0, 448, -448], pytest.approx(0.001 / 448, rel=1e-3))


@pytest.mark.parametrize("name", FP8_QUANTIZERS)
def test_a_row_of_zeros_has_zero_codes_and_a_usable_scale(backend, name):
    codes, scale = quantize_four_values(FP8_QUANTIZERS[name], [0] * 4, torch.bfloat16, FP8, backend)
    assert codes == [0] * 4
    assert 0 < scale <= 1


def test_a_channel_whose_reciprocal_scale_exceeds_fp16(backend):
    v = torch.tensor([0.001, -0.001, 0, 0], dtype=torch.float16, device=backend).view(1, 1, 4, 1)
    for smooth in (False, True):
        codes, scale, _ = ops.quantize_channels(v, smooth=smooth)
        assert codes.float().flatten().tolist() == [448, -448, *[0] * 62]
        assert scale.item() == pytest.approx(0.001 / 448, rel=1e-3)


@pytest.mark.parametrize(
    ("code", "expected"), [(FP8, [448, -448, 448, 1]), (torch.int8, [127, -128, 127, 1])], ids=str
)
def test_a_fixed_scale_saturates(backend, code, expected):
    x = torch.tensor([[1000, -1000, 465, 1.0]], device=backend)
    one, identity = ones(x, 1), torch.eye(4, device=backend).to(code)
    assert ops.quantize_static(x, one, code).float().tolist() == [expected]
    assert aiter.pertoken_quant(x, one, quant_dtype=code)[0].float().tolist() == [expected]
    options = {"activations": "static", "input_scale": one}
    stays_float = x.is_cuda and "float32 x" in ops.linear_kernel(x, identity, one, **options)
    out = ops.linear(x, identity, one, **options)
    assert out.tolist() == (x.tolist() if stays_float else [expected])


@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
def test_a_row_of_padding_gives_the_bias(backend, code):
    x = torch.randn(4, 64, dtype=torch.bfloat16, device=backend)
    x[2] = 0
    weight, scales = ops.quantize_weight(torch.randn(24, 64, device=backend), code)
    bias, quantized = (
        torch.randn(24, dtype=x.dtype, device=backend),
        ops.quantize_per_token(x, code),
    )
    experts = weight[None], scales[None], first_expert(x)[:, 0], bias[None]
    for out in (
        ops.scaled_matmul(*quantized, weight, scales, bias),
        ops.linear(x, weight, scales, bias, activations="group"),
        ops.grouped_matmul(*quantized, *experts),
        ops.grouped_matmul(x, None, *experts),
    ):
        assert out.isfinite().all()
        assert_same_bits(out[2], bias)


def packed(query, key, value, function=ops.packed_attention, **options):
    starts = (torch.tensor([0, part.shape[2]], device=part.device) for part in (query, key))
    out = function(*(part[0].transpose(0, 1) for part in (query, key, value)), *starts, **options)
    return out.transpose(0, 1)[None]


def varlen(query, key, value):
    most = {"max_seqlen_q": query.shape[2], "max_seqlen_k": key.shape[2]}
    return packed(query, key, value, sageattention.sageattn_varlen, **most)


def decoded(query, key, value, **options):
    length = torch.tensor([key.shape[2]], device=key.device)
    out = ops.decode_attention(query[:, :, 0], key, value, length, **options)
    return out.values.view(query.shape)


def decoded_from_fp8(query, key, value):
    codes, scales = ops.quantize_per_token(torch.stack([key, value]), FP8)
    return decoded(query, *codes, cache_scales=tuple(scales[..., 0]))


# Each takes one query. test_attention.py puts `ops.attention` through the same.
ATTENTIONS = {
    "packed_attention": packed,
    "decode_attention": decoded,
    "decode_attention from fp8": decoded_from_fp8,
    "sageattn": sageattention.sageattn,
    "sageattn_varlen": varlen,
}


def one_query(keys, device):
    return (torch.randn(1, 2, tokens, 64, device=device).half() for tokens in (1, keys, keys))


@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_zero_channel_of_values_gives_zero(backend, name):
    query, key, value = one_query(77, backend)
    value[..., 5] = 0
    out = ATTENTIONS[name](query, key, value)
    assert out.isfinite().all()
    assert (out == 0).all(1).flatten().nonzero().tolist() == [[5]]


@pytest.mark.parametrize("name", ATTENTIONS)
def test_no_partial_sum_of_attention_overflows(backend, name):
    zeros = torch.zeros(1, 1, 4096, 64, dtype=torch.float16, device=backend)
    out = ATTENTIONS[name](zeros[:, :, :1], zeros, zeros + 100)
    torch.testing.assert_close(out, zeros[:, :, :1] + 100, rtol=2e-3, atol=0)


def keys_seen(attend, keys, device):
    """Each key's value is a channel of its own."""
    query, key, value = one_query(keys, device)
    value.copy_(torch.eye(keys, 64))
    return attend(torch.zeros_like(query), key, value)[0, 1, 0].nonzero().flatten().tolist()


def test_each_entry_point_anchors_a_causal_mask_as_it_says(backend):
    for seen, attend in (
        (37, decoded),
        (37, lambda *operands: packed(*operands, causal="bottom-right")),
        (1, lambda *operands: packed(*operands, causal="top-left")),
        (1, lambda *operands: sageattention.sageattn(*operands, is_causal=True)),
    ):
        assert keys_seen(attend, 37, backend) == list(range(seen))


def test_ten_keys_with_the_last_four_masked(backend):
    mask = torch.arange(10, device=backend)[None] < 6
    for attend in (
        lambda *operands: decoded(*operands, mask=mask),
        lambda *operands: sageattention.sageattn(*operands, attn_mask=mask),
    ):
        assert keys_seen(attend, 10, backend) == list(range(6))


def test_decoding_refuses_a_head_size_that_it_cannot_take():
    heads = torch.zeros(1, 1, 1, 72)
    with pytest.raises(ValueError, match="a multiple of 16 channels"):
        decoded(heads, heads, heads)


def test_a_batch_may_share_one_cache(backend):
    query, key, value = one_query(37, backend)
    operands = torch.cat([query, -query]), key.expand(2, -1, -1, -1), value.expand(2, -1, -1, -1)
    assert_same_bits(decoded(*operands), decoded(*(part.contiguous() for part in operands)))
