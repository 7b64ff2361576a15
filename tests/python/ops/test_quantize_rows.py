import pytest
import torch

import op_reference as reference
from narrowbit import ops
from op_reference import FLOATS, FNUZ, FP8, activations, assert_same_bits, is_poisoned, poisoned

# Around each switch between kernels: short rows, each register count, and rows too long for them.
SHAPES = [(3, 1), (5, 7), (37, 8), (130, 128), (9, 264), (4, 512), (3, 520), (2, 1027), (1, 5120)]
SHAPES += [(140, 1024), (700, 5120), (3, 12288), (135, 14336), (2, 17920), (2, 32768), (2, 32776)]


@pytest.mark.parametrize("code", [torch.int8, FP8, FNUZ], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_per_token_matches_the_formula(backend, dtype, code):
    for shape in SHAPES:
        x = activations(*shape, dtype=dtype, device=backend)
        for smoothing in (None, torch.randn(shape[1], device=backend)):
            assert_same_bits(
                ops.quantize_per_token(x, code, smoothing=smoothing),
                reference.per_token(x, code, smoothing),
            )


@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
def test_quotients_beside_every_rounding_boundary(backend, code):
    top = reference.MAX_CODE[code]
    values = torch.arange(128, dtype=torch.uint8).view(code).float().nan_to_num(top)
    boundaries = (values[1:] + values[:-1]) / 2
    amax = torch.exp(8 * torch.randn(2000, 1))
    near = boundaries * reference.scale_of(amax, code)
    steps = [(near.view(torch.int32) + ulps).view(torch.float32) for ulps in (-1, 0, 1)]
    x = torch.cat([amax, *steps, -0.0 * amax, 0 * amax], 1).minimum(amax)
    x = torch.cat([x, -x], 1)
    assert_same_bits(ops.quantize_per_token(x.to(backend), code), reference.per_token(x, code))


@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
def test_rows_from_subnormal_to_huge(backend, code):
    sizes = torch.arange(-149, 128).float().exp2()[:, None]
    x = (torch.rand(len(sizes), 1024) * 2 - 1) * sizes
    assert_same_bits(ops.quantize_per_token(x.to(backend), code), reference.per_token(x, code))


@pytest.mark.parametrize("columns", [5, 64, 4096])
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_bad_value_shows_in_its_own_scale_only(backend, columns, bad):
    x = activations(4, columns, device=backend)
    x[2] = 0
    x[1, columns - 2] = bad
    codes, scales = ops.quantize_per_token(x, FP8)
    expected_codes, expected_scales = reference.per_token(x[[0, 2, 3]], FP8)
    assert not scales[1].isfinite()
    assert scales[2] == 1
    assert_same_bits(scales[[0, 2, 3]], expected_scales)
    assert_same_bits(codes.view(torch.int8)[[0, 2, 3]], expected_codes.view(torch.int8))
    assert ops.quantize_per_token_asymmetric(x)[1].isfinite().flatten().tolist() == [1, 0, 1, 1]


VIEWS = {
    "columns": lambda x: x[:, 64:128],
    "odd offset": lambda x: x[:, 1:1025],
    "every second row": lambda x: x[::2],
    "every second column": lambda x: x[:, ::2],
    "transposed": lambda x: x.T,
    "expanded rows": lambda x: x[:, None].expand(-1, 3, -1),
    "expanded columns": lambda x: x[:, :1].expand(-1, 16),
    "swapped": lambda x: x.view(4, 6, -1).transpose(0, 1),
    "four dimensions": lambda x: x.view(2, 3, 4, -1).permute(2, 0, 1, 3),
    "one dimension": lambda x: x[3],
    "negated": lambda x: torch._neg_view(x),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_give_what_copies_give(backend, view):
    x = VIEWS[view](activations(24, 1088, device=backend))
    smoothing = torch.randn(x.shape[-1], 2, device=backend)[:, 0]
    assert_same_bits(ops.quantize_per_token(x), reference.per_token(x))
    assert_same_bits(
        ops.quantize_per_token(x, smoothing=smoothing), reference.per_token(x, smoothing=smoothing)
    )


def test_floats_at_an_odd_address():
    x = torch.randn(4, 64)
    odd = torch.frombuffer(bytearray(1025), dtype=torch.float32, offset=1).view(4, 64).copy_(x)
    assert odd.data_ptr() % 4 == 1
    assert_same_bits(ops.quantize_per_token(odd), reference.per_token(x))


@pytest.mark.parametrize(("columns", "start"), [(1024, 0), (1024, 3), (64, 8), (100, 0)])
def test_padded_output_keeps_its_gaps(backend, columns, start):
    x = activations(5, columns, device=backend)
    buffer, scales = (
        poisoned((5, columns + 128), FP8, backend),
        poisoned((7,), torch.float32, backend),
    )
    ops.quantize_per_token(x, out=(buffer[:, start : start + columns], scales[1:6]))
    assert_same_bits(
        (buffer[:, start : start + columns], scales[1:6, None]), reference.per_token(x, FP8)
    )
    for gap in (buffer[:, :start], buffer[:, start + columns :], scales[:1], scales[6:]):
        assert is_poisoned(gap)


def test_transposed_output(backend):
    x = activations(6, 40, device=backend)
    out = poisoned((40, 6), torch.int8, backend).T, poisoned((6, 1), torch.float32, backend)
    assert_same_bits(ops.quantize_per_token(x, out=out), reference.per_token(x))


@pytest.mark.parametrize("order", ["token", "slot"])
@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64], ids=str)
def test_topk(backend, order, ids_dtype):
    for tokens, topk, columns in [(1, 3, 72), (5, 5, 1027), (33, 2, 5120)]:
        x = activations(tokens, columns, device=backend)
        table = torch.randn(7, columns, device=backend)
        ids = torch.randint(7, (topk, tokens), dtype=ids_dtype, device=backend).T
        expected = reference.per_token(x[:, None], FP8, table[ids])
        if order == "slot":
            expected = tuple(tensor.transpose(0, 1) for tensor in expected)
        assert_same_bits(ops.quantize_topk(x, table, ids, FP8, order=order), expected)


@pytest.mark.parametrize(
    ("experts", "skew", "columns"), [(128, 1, 2048), (300, 8, 1024), (3, 1, 2560)]
)
def test_topk_with_enough_tokens_to_be_grouped_by_expert(device, experts, skew, columns):
    x = activations(4001, columns, device=device)
    table = torch.randn(experts, columns, device=device)
    ids = (torch.rand(4001, 5, device=device) ** skew * (experts + 2)).int() - 1
    ids = torch.where(ids == -1, 1, torch.where(ids == 0, -1, ids))
    valid = (ids >= 0) & (ids < experts)
    codes, scales = ops.quantize_topk(x, table, ids)
    tokens = valid.nonzero()[:, 0]
    expected = reference.per_token(x[tokens], smoothing=table[ids[valid]])
    assert_same_bits((codes[valid], scales[valid]), expected)
    assert scales[~valid].unique().tolist() == codes[~valid].unique().tolist() == [0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_asymmetric(backend, dtype):
    for shape in SHAPES[1:]:
        x = (torch.randn(shape) + 3 * torch.randn(shape[0], 1)).to(dtype).to(backend)
        assert_same_bits(ops.quantize_per_token_asymmetric(x), reference.asymmetric(x))


def test_asymmetric_rows_with_no_range(backend):
    x = torch.tensor([0.0, 5.0, -3.0, 1e6], device=backend)[:, None].repeat(1, 16)
    x[3, 0] += 0.0625
    codes, scales, zero_points = ops.quantize_per_token_asymmetric(x)
    assert zero_points[:3, 0].tolist() == [0, -128, 127]
    assert codes[:3, 0].tolist() == [0, 127, -128]
    assert scales[0] == 1
    restored = ops.dequantize(codes, scales, zero_points=zero_points)
    torch.testing.assert_close(restored, x, rtol=1e-6, atol=0)


def test_empty_inputs(backend):
    none = torch.empty(0, 64, device=backend)
    assert [t.shape for t in ops.quantize_per_token(none)] == [(0, 64), (0, 1)]
    assert ops.quantize_per_token(none.T)[1].tolist() == [[1]] * 64
    table, ids = torch.ones(4, 64, device=backend), torch.zeros(3, 2, device=backend).int()
    assert [t.shape for t in ops.quantize_topk(none, table, ids[:0])] == [(0, 2, 64), (0, 2, 1)]
    assert ops.quantize_topk(table[:3], table, ids[:, :0])[0].shape == (3, 0, 64)
