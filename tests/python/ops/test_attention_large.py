"""Long sequences, offsets past 2^31 elements, and memory."""

import pytest
import torch

import attention_reference as reference
from attention_reference import gaussian, operands
from narrowbit import ops
from op_reference import assert_same_bits


def far_apart(tensor, dim):
    """A stride of 2^30 along `dim`, whose size is 3. A CPU touches few of the pages."""
    inner = tensor.select(dim, 0).contiguous()
    strides = [*inner.stride()[:dim], 2**30, *inner.stride()[dim:]]
    return tensor.new_empty(2**31 + inner.numel()).as_strided(tensor.shape, strides).copy_(tensor)


def quantized(x):
    return *ops.quantize_token_groups(x, 64), *ops.subtract_mean(x), *ops.quantize_channels(x)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_stride_of_2_to_the_30(backend, dim):
    x = gaussian(3, 3, 3, 64, device=backend)
    far = far_apart(x, dim)
    assert_same_bits(quantized(far), quantized(x))
    assert_same_bits(ops.attention(far, far, far), ops.attention(x, x, x))
    assert_same_bits(ops.attention(x, x, x, far[..., :3]), ops.attention(x, x, x, x[..., :3]))


def test_the_quantizers_on_the_last_head_of_a_huge_batch(roomy_cuda):
    # Sums of small whole numbers are exact in any order.
    x = torch.empty(129, 32, 4096, 128, dtype=torch.bfloat16, device=roomy_cuda).random_(-99, 100)
    for op in (
        lambda x: ops.quantize_token_groups(x, 64),
        ops.subtract_mean,
        ops.quantize_channels,
    ):
        assert_same_bits(tuple(part[-1:, -1:] for part in op(x)), op(x[-1:, -1:]))


def test_the_last_heads_of_a_huge_batch(gpu_backend, roomy_cuda):
    x = torch.empty(4100, 32, 128, 128, dtype=torch.bfloat16, device=gpu_backend).normal_()
    out, lse = ops.attention(x, x, x, scale=0.01, return_lse=True)
    reference.assert_attends((out[-1:], lse[-1:]), x[-1:], x[-1:], x[-1:], scale=0.01)


def test_the_last_sequence_of_a_huge_packed_batch(gpu_backend, roomy_cuda):
    x = torch.empty(513 * 1024, 32, 128, dtype=torch.bfloat16, device=gpu_backend).normal_()
    starts = torch.arange(0, len(x) + 1, 1024, device=gpu_backend)
    out = ops.packed_attention(x, x, x, starts, starts, scale=0.01)
    last_out, last = (tensor[-1024:].transpose(0, 1)[None] for tensor in (out, x))
    reference.assert_attends(last_out, last, last, last, scale=0.01)


@pytest.mark.parametrize("causal", [None, "bottom-right"])
def test_75600_tokens(gpu_backend, causal):
    query, key, value = operands(75600, 75600, gpu_backend, size=128, heads=(1, 1))
    out, lse = ops.attention(query, key, value, causal=causal, return_lse=True)
    assert out.isfinite().all()
    last = query[:, :, -256:], key, value
    reference.assert_attends((out[:, :, -256:], lse[:, :, -256:]), *last, causal=causal)
    expected = reference.exact(*last, causal=causal)[0]
    assert reference.cosine(out[:, :, -256:], expected) >= 0.999
    assert reference.relative_l1(out[:, :, -256:], expected) <= 0.04


def test_a_long_sum_loses_no_terms(backend):
    """fp8 tensor cores keep too few bits to add up this many equal terms by themselves."""
    query, key, value = operands(2, 75600, backend, size=16, heads=(1, 1), dtype=torch.float16)
    out = ops.attention(torch.zeros_like(query), key, torch.full_like(value, 3))
    torch.testing.assert_close(out, torch.full_like(out, 3), rtol=5e-3, atol=0)


@pytest.mark.parametrize("size", [64, 128])
def test_extra_memory_is_at_most_the_8_bit_operands(gpu_backend, size):
    x = torch.randn(2, 8, 4096, size, dtype=torch.bfloat16, device=gpu_backend)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = ops.attention(x, x, x)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes
    assert extra <= 3 * x.numel() * (1 + 4 / size)
