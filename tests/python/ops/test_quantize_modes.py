import pytest
import torch

import op_reference as reference
from narrowbit import ops
from op_reference import FLOATS, FNUZ, FP8, activations, assert_same_bits, random_codes

CODES = pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
DTYPES = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@DTYPES
@pytest.mark.parametrize("shape", [(3, 37), (150, 2048), (2, 3, 64)])
def test_static(backend, dtype, shape):
    x = activations(*shape, dtype=dtype, device=backend)
    scale, zero = torch.tensor([0.0123456]), torch.tensor([-7], dtype=torch.int32)
    values, given = x.cpu().float(), scale.to(backend)
    assert_same_bits(ops.quantize_static(x, given), reference.encode(values / scale, torch.int8))
    product = values * (1 / scale)
    assert_same_bits(ops.quantize_static(x, given, FP8), reference.encode(product, FP8))
    assert_same_bits(
        ops.quantize_static(x, given, zero_point=zero.to(backend)),
        reference.encode(product.round() + zero, torch.int8),
    )


@pytest.mark.parametrize("code", [torch.int8, FP8, FNUZ], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_finite_16_bit_value(backend, dtype, code):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0).view(-1, 64)
    codes = ops.quantize_static(x.to(backend), torch.ones(1, device=backend), code)
    assert_same_bits(codes, reference.encode(x.float(), code))


@CODES
def test_static_scales_of_zero_and_nearly_zero(backend, code):
    x = torch.tensor([0.0, 1.0] * 8, device=backend)
    assert not ops.quantize_static(x, torch.zeros(1, device=backend), code).float().any()
    codes = ops.quantize_static(x, torch.full((1,), 1e-44, device=backend), code)
    assert codes.float().tolist() == [0, reference.MAX_CODE[code]] * 8


@CODES
@DTYPES
def test_groups(backend, dtype, code):
    for shape in [(5, 512), (2, 3, 328), (70, 100), (3, 259)]:
        x = activations(*shape, dtype=dtype, device=backend)
        x[1, ..., :128] = 0
        for power_of_two in (False, True):
            assert_same_bits(
                ops.quantize_per_group(x, code, power_of_two=power_of_two),
                reference.per_group(x, code, power_of_two),
            )


@CODES
@DTYPES
@pytest.mark.parametrize("transposed", [False, True])
def test_weights(backend, dtype, code, transposed):
    for shape in [(576, 256), (130, 257), (1, 1)]:
        weight = activations(*shape, dtype=dtype, device=backend)
        weight = weight.T if transposed else weight
        for granularity, expected in reference.PER_GRANULARITY.items():
            assert_same_bits(ops.quantize_weight(weight, code, granularity), expected(weight, code))


def test_blocks_of_zero_and_nan(backend):
    weight = torch.zeros(576, 256, device=backend)
    weight[575, 0], weight[0, 255] = 448 * 3, float("nan")
    codes, scales = ops.quantize_weight(weight, FP8, "block")
    assert scales.nan_to_num(-1).tolist() == [[1, -1], [1, 1], [1, 1], [1, 1], [3, 1]]
    assert codes[128:].float().sum() == 448
    assert ops.quantize_weight(weight, FP8, "tensor")[1].isnan()
    assert ops.quantize_weight(weight[1:9], FP8, "tensor")[1] == 1
    assert ops.quantize_weight(weight[:0], FP8, "tensor")[1] == 1


@pytest.mark.parametrize("code", [torch.int8, FP8, FNUZ], ids=str)
@DTYPES
@pytest.mark.parametrize("scale_shape", [(1,), (200,), (200, 1), (200, 3), (2, 3)])
def test_dequantize(backend, dtype, code, scale_shape):
    codes = torch.randint(256, (200, 300), dtype=torch.uint8).view(code)
    scales = torch.rand(scale_shape)
    expected = (codes.float() * reference.spread(scales, codes.shape)).to(dtype)
    actual = ops.dequantize(codes.to(backend), scales.to(backend), dtype).cpu()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits(actual.nan_to_num(0), expected.nan_to_num(0))


@DTYPES
def test_column_amax(backend, dtype):
    first, second = activations(2, 150, 333, dtype=dtype, device=backend)
    second[7, 5] = float("nan")
    running = ops.column_amax(first.T.contiguous().T)
    assert ops.column_amax(second, running) is running
    expected = torch.cat([first, second]).float().abs().amax(0)
    torch.testing.assert_close(running, expected, rtol=0, atol=0, equal_nan=True)


def test_squared_error(backend):
    exact = activations(3, 70, 333, dtype=torch.float32, device=backend)
    rounded = exact.bfloat16()
    expected = [(rounded.double() - exact).square().sum(), exact.double().square().sum()]
    torch.testing.assert_close(
        ops.squared_error(rounded, exact), torch.stack(expected), rtol=1e-5, atol=0
    )


def test_row_sums(backend):
    codes = random_codes((45, 1001), torch.int8, backend)
    for view in (codes, codes.T, codes[:, :0]):
        assert_same_bits(ops.row_sums(view), view.sum(1).int())
