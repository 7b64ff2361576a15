"""Offsets past 2^31 elements. On a CPU only a few rows are touched, so little memory is used."""

import pytest
import torch

from narrowbit import ops
from op_reference import FP8, assert_same_bits


def far_apart(rows):
    spread = rows.new_empty(2**31 + rows.shape[1]).as_strided(rows.shape, (2**30, 1))
    return spread.copy_(rows)


@pytest.mark.parametrize("columns", [64, 1024, 1027])
def test_a_token_stride_of_2_to_the_30(backend, columns):
    x = torch.randn(3, columns, dtype=torch.bfloat16, device=backend)
    far = far_apart(x)
    codes, scales = ops.quantize_per_token(x)
    far_codes = far_apart(torch.zeros_like(codes))
    ops.quantize_per_token(far, out=(far_codes, torch.empty_like(scales)))
    assert_same_bits(far_codes, codes)
    for op in (
        ops.quantize_per_group,
        ops.column_amax,
        lambda x: ops.quantize_weight(x, FP8, "block"),
        lambda x: ops.quantize_weight(x, FP8, "tensor"),
        lambda x: ops.linear(x, codes, scales, activations="float"),
    ):
        assert_same_bits(op(far), op(x))
    for op in (
        ops.row_sums,
        lambda codes: ops.dequantize(codes, scales),
        lambda codes: ops.scaled_matmul(codes, scales, codes, scales),
    ):
        assert_same_bits(op(far_codes), op(codes))


@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
def test_the_last_row_of_a_huge_batch(cuda, code):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    x = torch.randn(131072, 17920, dtype=torch.bfloat16, device=cuda)
    codes, scales = ops.quantize_per_token(x, code)
    assert_same_bits((codes[-1:], scales[-1:]), ops.quantize_per_token(x[-1:], code))
    del codes
    weight = ops.quantize_weight(x[:17920, :128], code)
    tail = ops.linear(x[-4096:, :128], *weight)
    assert_same_bits(ops.linear(x[:, :128], *weight)[-4096:], tail)
    torch.cuda.empty_cache()
