import pytest
import torch

import op_reference as reference
from narrowbit.compat import aiter
from op_reference import FNUZ, FP8, activations, assert_same_bits, is_poisoned, poisoned

ROUNDINGS = pytest.mark.parametrize("rounding", ["nearest", "truncate"])


def outputs(shape, device, dtype=torch.int8):
    return poisoned(shape, dtype, device), poisoned((*shape[:-1], 1), torch.float32, device)


@ROUNDINGS
@pytest.mark.parametrize("code", [torch.int8, FP8, FNUZ], ids=str)
@pytest.mark.parametrize("smoothing_shape", [(72,), (3, 72), (2, 1, 3, 72), (2, 5, 3, 1)])
def test_pertoken_quant(backend, rounding, code, smoothing_shape):
    x, smoothing = activations(2, 5, 3, 72, device=backend), torch.randn(smoothing_shape)
    assert_same_bits(
        aiter.pertoken_quant(x, x_scale=smoothing.to(backend), quant_dtype=code, rounding=rounding),
        reference.per_token(x, code, smoothing, rounding == "truncate"),
    )


def test_pertoken_quant_casts_the_scale_last(backend):
    x = activations(9, 256, device=backend)
    codes, scales = reference.per_token(x, max_code=200)
    assert_same_bits(
        aiter.pertoken_quant(x, scale_dtype=torch.bfloat16, dtypeMax=200),
        (codes, scales.bfloat16()),
    )


@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (4, 1), (3, 4, 1), (64,)])
def test_pertoken_quant_with_a_given_scale(backend, code, shape):
    x, smoothing, scale = activations(3, 4, 64), torch.randn(64), torch.randn(shape) / 50
    given = scale.to(backend)
    codes, returned = aiter.pertoken_quant(
        x.to(backend), given, smoothing.to(backend), quant_dtype=code
    )
    assert returned is given
    assert_same_bits(codes, reference.encode(x.float() * smoothing / scale, code))


@ROUNDINGS
@pytest.mark.parametrize("m", [1, 48, 300])
def test_smoothquant_into_padded_rows_that_end_early(backend, rounding, m):
    n = 5120
    x, smoothing = activations(m, n, device=backend), torch.randn(1, n, device=backend)
    memory = poisoned(((m - 1) * (n + 128) + n,), torch.int8, backend)
    out, scales = memory.as_strided((m, n), (n + 128, 1)), poisoned((m, 1), torch.float32, backend)
    assert aiter.smoothquant_fwd(out, x, smoothing, scales, rounding=rounding) is None
    expected = reference.per_token(x, torch.int8, smoothing, rounding == "truncate")
    assert_same_bits((out, scales), expected)
    assert is_poisoned(memory.as_strided((m - 1, 128), (n + 128, 1), n))


@ROUNDINGS
@pytest.mark.parametrize(("m", "topk"), [(1, 5), (3, 3), (32, 5)])
def test_both_moe_forms_are_slot_major(backend, rounding, m, topk):
    n = 1024
    x, table = activations(m, 1, n, device=backend), torch.randn(6, n, device=backend)
    ids = torch.randint(6, (m, topk), dtype=torch.int32, device=backend)
    expected = reference.per_token(x, torch.int8, table[ids], rounding == "truncate")
    expected = tuple(tensor.transpose(0, 1).flatten() for tensor in expected)

    out, scales = outputs((m, topk, n), backend)
    aiter.moe_smoothquant_fwd(out, x, table, ids, scales, rounding=rounding)
    assert_same_bits((out.flatten(), scales.flatten()), expected)

    out, scales = outputs((m, topk, n), backend)
    swapped = out.view(topk, m, n).transpose(0, 1)
    aiter.smooth_per_token_scaled_quant(
        swapped, x.expand(m, topk, n), scales, table, ids, rounding=rounding
    )
    assert_same_bits((out.flatten(), scales.flatten()), expected)


def test_moe_leaves_rows_of_unknown_experts_unwritten(backend):
    x, table = activations(2, 64, device=backend), torch.randn(4, 64, device=backend)
    ids = torch.tensor([[-1, 3], [4, 0]], dtype=torch.int32, device=backend)
    out, scales = outputs((2, 2, 64), backend, FP8)
    aiter.moe_smoothquant_fwd(out, x, table, ids, scales)
    assert is_poisoned(out[0])
    assert is_poisoned(scales[0])
    assert_same_bits((out[1], scales[1]), reference.per_token(x, FP8, table[[3, 0]]))


def test_without_a_map_every_row_uses_the_first_vector(backend):
    x, table = activations(5, 9000, device=backend), torch.randn(3, 9000, device=backend)
    out, scales = outputs((5, 9000), backend)
    unused_hash = torch.tensor([2], dtype=torch.int32, device=backend)
    aiter.smooth_per_token_scaled_quant(out, x, scales, table, smooth_scale_map_hash=unused_hash)
    assert_same_bits((out, scales), reference.per_token(x, smoothing=table[0]))


@pytest.mark.parametrize("n", [64, 1024, 1001])
@pytest.mark.parametrize(("limit", "written"), [(3, [0, 5]), (99, [0, 5, 6, 7]), (0, []), (-1, [])])
def test_map_hash_and_row_limit(backend, n, limit, written):
    def int32(values):
        return torch.tensor(values, dtype=torch.int32, device=backend)

    x, table = activations(4, 2, n, device=backend), torch.randn(3, n, device=backend)
    ids, hashed = int32([0, -1, 1, 2, 4, 3, 0, 3]), int32([2, -1, 3, 1])
    out, scales = outputs((8, n), backend)
    aiter.smooth_per_token_scaled_quant(
        out.view(4, 2, n), x, scales, table, ids, False, int32([limit]), 2, hashed
    )
    expected = reference.per_token(x.view(8, n)[written], smoothing=table[hashed[ids[written]]])
    assert_same_bits((out[written], scales[written]), expected)
    skipped = [row for row in range(8) if row not in written]
    assert is_poisoned(out[skipped])
    assert is_poisoned(scales[skipped])


@pytest.mark.parametrize("strides", [(3, 1), (7, 2), (1, 4), (2, 9), (3, 4), (5, 3)])
def test_scales_follow_the_memory_order_of_padded_rows(backend, strides):
    x, smoothing = activations(4, 3, 64, device=backend), torch.randn(64, device=backend)
    out = poisoned((4096,), torch.int8, backend)
    out = out.as_strided(x.shape, (strides[0] * 72, strides[1] * 72, 1))
    scales = poisoned((12,), torch.float32, backend)
    aiter.smooth_per_token_scaled_quant(out, x, scales, smoothing)
    codes, expected = reference.per_token(x, smoothing=smoothing)
    addresses = torch.arange(4)[:, None] * strides[0] + torch.arange(3) * strides[1]
    assert_same_bits((out, scales), (codes, expected.flatten()[addresses.flatten().argsort()]))


def test_errors_use_the_callers_names():
    x, table, ids = torch.ones(4, 2, 8).half(), torch.ones(3, 8), torch.zeros(4, 2).int()
    out, scales = outputs((4, 2, 8), "cpu")
    with pytest.raises(ValueError, match=r"`out` has shape \[2, 4, 8\].*out.transpose\(0, 1\)"):
        aiter.smooth_per_token_scaled_quant(out.view(2, 4, 8), x, scales, table, ids)
    with pytest.raises(ValueError, match=r"`out` has strides .* do not overlap"):
        aiter.smooth_per_token_scaled_quant(out.as_strided(x.shape, (8, 16, 1)), x, scales, table)
    with pytest.raises(ValueError, match=r"`smooth_scale_map` has shape \[3, 2\], but needs 8"):
        aiter.smooth_per_token_scaled_quant(out, x, scales, table, ids[:3])
    with pytest.raises(ValueError, match=r"^moe_smoothquant_fwd: `y_scale` has shape \[4, 1\]"):
        aiter.moe_smoothquant_fwd(out, x[:, 0], table, ids, scales[:, 0])
    with pytest.raises(ValueError, match=r"^smoothquant_fwd: `x_scale` has dtype float16"):
        aiter.smoothquant_fwd(out, x, table[0].half(), scales)
    with pytest.raises(ValueError, match=r"`x_scale` has shape \[4, 2, 1\], but needs \[8\] or"):
        aiter.smoothquant_fwd(out, x, torch.ones(4, 2, 1), scales)
    with pytest.raises(ValueError, match="`rounding` is 'up'"):
        aiter.smoothquant_fwd(out, x, table[0], scales, rounding="up")
    with pytest.raises(ValueError, match=r"`x_scale` has shape \[3, 8\], but needs to broadcast"):
        aiter.pertoken_quant(x, x_scale=table)
    with pytest.raises(ValueError, match="`dtypeMax` is 0"):
        aiter.pertoken_quant(x, dtypeMax=0)
    with pytest.raises(ValueError, match=r"`scale_dtype` is torch\.int8"):
        aiter.pertoken_quant(x, scale_dtype=torch.int8)
    with pytest.raises(ValueError, match="`y_scale` has memory in common with `x_scale`"):
        aiter.moe_smoothquant_fwd(out, x[:, 0], table, ids, table[0])
    with pytest.raises(ValueError, match="`scales` has memory in common with `smooth_scale_map`"):
        aiter.smooth_per_token_scaled_quant(out, x, ids.view(torch.float32), table, ids)
    assert is_poisoned(out)
    assert is_poisoned(scales)
