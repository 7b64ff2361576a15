import pytest
import torch

import attention_reference as reference
from attention_reference import assert_attends, gaussian, in_layout, operands
from narrowbit.compat import sageattention as sage
from op_reference import assert_same_bits

each_layout = pytest.mark.parametrize("layout", ["HND", "NHD"])


def stored(tensors, layout):
    return [in_layout(tensor, layout).contiguous() for tensor in tensors]


def as_hnd(results, layout):
    return tuple(in_layout(part, layout) if part.dim() == 4 else part for part in results)


@each_layout
def test_per_block_int8(device, layout):
    q, k, _ = operands(130, 77, device, size=72, batch=2, heads=(4, 1))
    km = k.mean(2)
    keys = reference.token_groups(k, 64, km)
    for mean in (km, in_layout(km[:, :, None], layout)):
        results = sage.per_block_int8(*stored((q, k), layout), mean, tensor_layout=layout)
        queries = reference.token_groups(q, 128, factor=72**-0.5 * 1.44269504)
        assert_same_bits(as_hnd(results, layout), (*queries, *keys))
    results = sage.per_block_int8(*stored((q, k), layout), None, 64, 128, 0.3, layout)
    queries = reference.token_groups(q, 64, factor=0.3 * 1.44269504)
    assert_same_bits(as_hnd(results, layout), (*queries, *reference.token_groups(k, 128)))


@each_layout
def test_per_warp_int8(device, layout):
    q, k, _ = operands(130, 77, device, heads=(4, 2), dtype=torch.float16)
    results = sage.per_warp_int8(*stored((q, k), layout), k.mean(2), tensor_layout=layout)
    assert results[1].shape == (1, 4, 8)
    expected = *reference.token_groups(q, 32, pad_to=128), *reference.token_groups(k, 64, k.mean(2))
    assert_same_bits(as_hnd(results, layout), expected)
    results = sage.per_warp_int8(*stored((q, k), layout), None, 64, 16, 128, layout)
    expected = *reference.token_groups(q, 16, pad_to=64), *reference.token_groups(k, 128)
    assert_same_bits(as_hnd(results, layout), expected)


@each_layout
def test_the_quantizers_of_values(device, layout):
    v = gaussian(2, 3, 77, 64, device=device) + 2
    [given] = stored([v], layout)
    smoothed, vm = as_hnd(sage.sub_mean(given, layout), layout)
    torch.testing.assert_close(vm, v.float().mean(2).bfloat16())
    assert_same_bits(smoothed, reference.less_mean(v, vm))

    codes, scales, vm = as_hnd(sage.per_channel_fp8(given, layout), layout)
    torch.testing.assert_close(vm, v.float().mean(2))  # of 77 tokens, not of 80
    assert_same_bits((codes, scales), reference.channels(v, vm))
    *results, vm = sage.per_channel_fp8(given, layout, 2.25, False)
    assert vm is None
    assert_same_bits(as_hnd(results, layout), reference.channels(v, max_code=2.25))


@each_layout
def test_sageattn(device, layout):
    given = operands(70, 150, device, size=160, batch=2, heads=(4, 2))
    out = sage.sageattn(*stored(given, layout), tensor_layout=layout)
    assert out.is_contiguous()
    assert_attends(in_layout(out, layout), *given)
    result = sage.sageattn(*stored(given, layout), layout, True, 0.05, True)
    assert_attends(as_hnd(result, layout), *given, causal="top-left", scale=0.05)
    mask = (torch.rand(2, 4, 70, 150) < 0.5).to(device)
    out = sage.sageattn(*stored(given, layout), layout, attn_mask=mask)
    assert_attends(in_layout(out, layout), *given, mask)


def test_sageattn_varlen(device):
    q, k, v = operands(100, 150, device, heads=(4, 2))
    starts = [torch.tensor(edges, device=device).int() for edges in ([0, 30, 100], [0, 60, 150])]
    packed = [tensor[0] for tensor in stored((q, k, v), "NHD")]
    for causal in (None, "top-left"):
        out = sage.sageattn_varlen(*packed, *starts, 70, 90, causal is not None, 0.1)
        out = out.transpose(0, 1)[None]
        for queries, keys in ((slice(30), slice(60)), (slice(30, None), slice(60, None))):
            part = q[:, :, queries], k[:, :, keys], v[:, :, keys]
            assert_attends(out[:, :, queries], *part, causal=causal, scale=0.1)


def test_options_that_ask_for_nothing_are_let_through():
    given = operands(9, 9, "cpu")
    out = sage.sageattn(*given, attn_mask=None, dropout_p=0.0, scale=None, enable_gqa=True)
    assert_same_bits(out, sage.sageattn(*given))


X = torch.ones(1, 4, 8, 16, dtype=torch.float16)
STARTS = torch.tensor([0, 4])
VARLEN = (X[0], X[0], X[0], STARTS, STARTS, 4, 4)
CASES = {
    "sageattn: `dropout_p` was given": lambda: sage.sageattn(X, X, X, dropout_p=0.1),
    "the softmax scale is `sm_scale`": lambda: sage.sageattn(X, X, X, scale=0.5),
    "`window_size` was given": lambda: sage.sageattn(X, X, X, window_size=(4, 0)),
    "sageattn: `tensor_layout` is 'BHSD'": lambda: sage.sageattn(X, X, X, "BHSD"),
    "sageattn: `k` has dtype bfloat16": lambda: sage.sageattn(X, X.bfloat16(), X),
    "`k` has shape .* HND order": lambda: sage.sageattn(X, X[:, :, :3], X[:, :, :3], "NHD"),
    "sageattn: `attn_mask` has shape": lambda: sage.sageattn(X, X, X, attn_mask=X),
    "sageattn_varlen: `attn_mask` was given": lambda: sage.sageattn_varlen(*VARLEN, attn_mask=X),
    "`cu_seqlens_k` has shape": lambda: sage.sageattn_varlen(*VARLEN[:4], STARTS[:1], 4, 4),
    "per_block_int8: `tensor_layout` is": lambda: sage.per_block_int8(X, X, tensor_layout="hnd"),
    "per_block_int8: `BLKK` is 48": lambda: sage.per_block_int8(X, X, BLKK=48),
    "per_block_int8: `km` has shape": lambda: sage.per_block_int8(X, X, X),
    "per_warp_int8: `BLKQ` is 48": lambda: sage.per_warp_int8(X, X, BLKQ=48),
    "per_warp_int8: `k` has dtype float32": lambda: sage.per_warp_int8(X, X.float()),
    "sub_mean: `tensor_layout` is": lambda: sage.sub_mean(X, "NDH"),
    "`scale_max` is 1000.*at most 448": lambda: sage.per_channel_fp8(X, scale_max=1000.0),
    "per_warp_int8: `k` has dtype": lambda: sage.per_warp_int8(X.half(), X.bfloat16()),
    "per_block_int8: `k` has head size 8": lambda: sage.per_block_int8(X, X[..., :8]),
    "per_block_int8: `k` has batch size": lambda: sage.per_block_int8(X, torch.cat([X, X])),
    "`is_causal` is 'bottom-right'": lambda: sage.sageattn(X, X, X, is_causal="bottom-right"),
    "per_channel_fp8: `scale_max` is": lambda: sage.per_channel_fp8(X, scale_max=-1.0),
}


@pytest.mark.parametrize("message", CASES)
def test_errors_use_the_callers_names(message):
    with pytest.raises(ValueError, match=message):
        CASES[message]()
