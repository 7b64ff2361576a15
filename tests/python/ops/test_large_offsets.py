"""Offsets past 2^31 elements. On a CPU only a few rows are touched, so little memory is used."""

import pytest
import torch

import four_bit_reference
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
def test_the_last_row_of_a_huge_batch(roomy_cuda, code):
    x = torch.randn(131072, 17920, dtype=torch.bfloat16, device=roomy_cuda)
    codes, scales = ops.quantize_per_token(x, code)
    assert_same_bits((codes[-1:], scales[-1:]), ops.quantize_per_token(x[-1:], code))
    del codes
    weight = ops.quantize_weight(x[:17920, :128], code)
    tail = ops.linear(x[-4096:, :128], *weight)
    assert_same_bits(ops.linear(x[:, :128], *weight)[-4096:], tail)


@pytest.mark.parametrize("columns", [64, 1024, 1027])
def test_a_token_stride_of_2_to_the_30_in_4_bits(backend, columns):
    x = torch.randint(-2, 3, (3, columns), device=backend).bfloat16()
    far = far_apart(x)
    weight = four_bit_reference.random_weight(
        "nf4", (24, columns), 64, backend, exact_scales=True, exact_codes=True
    )
    assert_same_bits(ops.linear_4bit(far, weight), ops.linear_4bit(x, weight))
    assert_same_bits(ops.quantize_4bit(far, "nf4").codes, ops.quantize_4bit(x, "nf4").codes)


def test_the_last_rows_of_a_4_bit_weight_past_2_to_the_32(roomy_cuda, gpu_backend):
    """Its bytes, not only its values, number more than 2^31."""
    w = torch.empty(2**20 + 128, 4096, dtype=torch.bfloat16, device=gpu_backend)
    for format, nested in (("nf4", True), ("fp4", False), ("int4", False)):
        check_last_rows(w.normal_(), format, nested)


def check_last_rows(w, format, nested, tail=128):
    whole = ops.quantize_4bit(w, format, nested=nested)
    expected = four_bit_reference.quantize(w[-tail:], format)
    if nested:
        # The mean largest magnitude of 64 Gaussian values.
        assert whole.nested_offset.item() == pytest.approx(2.596, abs=0.003)
        expected = four_bit_reference.nest(expected, whole.nested_offset)
    for name, part in four_bit_reference.tensors_of(expected).items():
        assert_same_bits(getattr(whole, name).flatten()[-part.numel() :], part.flatten())
    values = four_bit_reference.dequantize(expected).to(w.device)
    ops.dequantize_4bit(whole, out=w)
    assert_same_bits(w[-tail:], values.to(w.dtype))
    for m in (1, 16, 32):
        x = w.new_empty(m, w.shape[1]).normal_()
        four_bit_reference.assert_close_product(ops.linear_4bit(x, whole)[:, -tail:], x, values)
