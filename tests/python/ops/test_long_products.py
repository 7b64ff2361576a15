"""Sums that go round a kernel's ring three times or more. compute-sanitizer runs these too."""

import pytest
import torch

import four_bit_reference
from guarded_memory import GuardedAllocations
from narrowbit import ops
from op_reference import FP8, assert_same_bits

pytestmark = pytest.mark.usefixtures("fp32_sums")


def signs(*shape):
    """With scales that are powers of two, fp32 holds every partial sum."""
    return torch.randint(-1, 2, shape).float()


@pytest.mark.parametrize(("m", "n", "k"), [(1024, 2304, 2048), (64, 8448, 4096)])
def test_block_scales(device, m, n, k):
    a, weight = signs(m, k), signs(n, k)
    a_scales = 2.0 ** signs(m, k // 128)
    weight_scales = 2.0 ** signs(n // 128, k // 128)
    values = weight * weight_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    exact = (a * a_scales.repeat_interleave(128, 1)) @ values.T
    operands = [t.to(device) for t in (a.to(FP8), a_scales, weight.to(FP8), weight_scales)]
    with GuardedAllocations():
        found = ops.scaled_matmul(*operands)
    assert_same_bits(found.cpu(), exact.bfloat16())


@pytest.mark.parametrize("block_size", [32, 64, 128])
@pytest.mark.parametrize("kind", ["nf4-nested", "int4-bf16-zeros"])
def test_four_bits(device, kind, block_size):
    options = {"exact_scales": True, "exact_codes": True}
    weight = four_bit_reference.random_weight(kind, (136, 12800), block_size, device, **options)
    values = four_bit_reference.dequantize(weight).float().cpu()
    for m in (3, 20, 90):
        x = signs(m, 12800)
        found = ops.linear_4bit(x.bfloat16().to(device), weight)
        assert_same_bits(found.cpu(), (x @ values.T).bfloat16())
