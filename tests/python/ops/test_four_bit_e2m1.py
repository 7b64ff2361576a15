"""MXFP4 and NVFP4."""

import dataclasses

import pytest
import torch

from e2m1_reference import BLOCK_SIZES, decode, random_weight, weight_of
from narrowbit import ops
from narrowbit.ops import _four_bit_linear
from op_reference import FLOATS, FP8, assert_close_product, assert_same_bits

each_format = pytest.mark.parametrize("format", BLOCK_SIZES)
ROWS = [1, 2, 3, 4, 8, 9, 17, 33, 200]
SHAPES = [(1, 32), (17, 48), (72, 96), (9, 128), (131, 160), (65, 592), (264, 1024), (12, 4384)]


@pytest.fixture(autouse=True)
def _always_our_kernels(monkeypatch):
    monkeypatch.setattr(_four_bit_linear, "_FEW_ROWS", 2**31)


def shapes_for(format):
    return [shape for shape in SHAPES if shape[1] % BLOCK_SIZES[format] == 0]


@each_format
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_code_decodes_with_every_scale(backend, format, dtype):
    blocks = 512 // BLOCK_SIZES[format]
    every_byte = torch.arange(256, dtype=torch.uint8)
    scales = every_byte[:, None].repeat(1, blocks).view(FP8 if format == "nvfp4" else torch.uint8)
    weight = weight_of(format, every_byte.repeat(256, 1), scales, 0.0123, backend)
    actual, expected = ops.dequantize_4bit(weight, dtype).cpu(), decode(weight).to(dtype)
    is_nan = expected.isnan()
    assert is_nan[255].all()
    assert torch.equal(actual.isnan(), is_nan)
    assert_same_bits(actual[~is_nan], expected[~is_nan])


@each_format
def test_each_block_decodes_with_its_own_scale(backend, format):
    for shape in shapes_for(format):
        weight = random_weight(format, shape, backend, global_scale=0.0123)
        assert_same_bits(ops.dequantize_4bit(weight), decode(weight))


@each_format
@pytest.mark.parametrize("dtype", FLOATS)
def test_products_of_small_integers_are_exact(backend, format, dtype):
    for shape in shapes_for(format):
        weight = random_weight(format, shape, backend)
        values, bias = decode(weight).double(), torch.randint(-50, 50, shape[:1]).to(dtype)
        for rows in ROWS:
            x = torch.randint(-2, 3, (rows, shape[1])).to(dtype)
            actual = ops.linear_4bit(x.to(backend), weight, bias.to(backend)).cpu()
            assert torch.equal(actual, (x.double() @ values.T + bias).to(dtype)), (shape, rows)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [1, 40])
def test_products_with_a_small_global_scale(backend, dtype, rows):
    weight = random_weight("nvfp4", (72, 512), backend, global_scale=0.02 / 6 / 448)
    weight = dataclasses.replace(weight, scales=(weight.scales.float() * 64).to(FP8))
    x = torch.randn(rows, 512).to(dtype)
    actual = ops.linear_4bit(x.to(backend), weight).cpu()
    assert_close_product(actual, x, decode(weight), sum_error=torch.finfo(dtype).eps / 4 + 2**-18)


@each_format
@pytest.mark.parametrize("rows", [1, 40])
def test_a_nan_scale_spoils_its_own_channel(backend, format, rows):
    weight = random_weight(format, (20, 256), backend)
    weight.scales.view(torch.uint8)[7, 3] = 255
    actual = ops.linear_4bit(torch.ones(rows, 256, device=backend).bfloat16(), weight).cpu()
    assert torch.equal(actual.isnan(), (torch.arange(20) == 7).expand(rows, -1))


@each_format
def test_gradients_and_compilation(device, format):
    weight = random_weight(format, (24, 128), device)
    x = torch.randn(5, 128, device=device, requires_grad=True)
    compiled = torch.compile(
        lambda x: ops.linear_4bit(x, weight), fullgraph=True, backend="aot_eager"
    )
    compiled(x).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), decode(weight).sum(0).expand(5, -1))


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("mxfp4", {"block_size": 64}, "`block_size` is 64, but needs to be 32 for mxfp4"),
        ("nvfp4", {"block_size": 32}, "`block_size` is 32, but needs to be 16 for nvfp4"),
        ("mxfp4", {"shape": (4, 48)}, "multiple of `block_size`, 32, for mxfp4"),
        ("mxfp4", {"shape": (256,)}, "needs 2 sizes for mxfp4"),
        ("mxfp4", {"codes": torch.ones(32, 4, dtype=torch.uint8)}, "`codes` has shape"),
        ("mxfp4", {"scales": torch.ones(4, 2)}, "`scales` has dtype float32, but needs uint8"),
        ("nvfp4", {"scales": torch.ones(4, 4, dtype=torch.uint8)}, "needs float8_e4m3fn"),
        ("nvfp4", {"scales": torch.ones(4, 2).to(FP8)}, "`scales` has shape"),
        ("mxfp4", {"global_scale": torch.ones(1)}, "`global_scale` needs nvfp4"),
        ("nvfp4", {"global_scale": None}, "`global_scale` is missing"),
        ("nvfp4", {"global_scale": torch.ones(2)}, "`global_scale` has shape"),
        ("nvfp4", {"global_scale": torch.ones(1).half()}, "`global_scale` has dtype"),
        ("nvfp4", {"zero_points": torch.ones(1, 4, dtype=torch.int32)}, "`zero_points` need int4"),
    ],
)
def test_fields_that_do_not_fit_together_are_named(format, changes, message):
    with pytest.raises(ValueError, match=message):
        ops.dequantize_4bit(dataclasses.replace(random_weight(format, (4, 64), "cpu"), **changes))


@each_format
def test_quantizing_is_refused(format):
    with pytest.raises(ValueError, match=f"`format` is '{format}'"):
        ops.quantize_4bit(torch.ones(4, 64), format, block_size=32)
