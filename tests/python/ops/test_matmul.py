import pytest
import torch

import op_reference as reference
from narrowbit import ops
from op_reference import (
    FLOATS,
    FP8,
    activations,
    assert_close_product,
    assert_same_bits,
    decode,
    random_codes,
    random_scales,
)

# (M, N, K): each tile width, ragged edges, and rows that no 16-byte load can take.
SHAPES = [(1, 1, 1), (1, 200, 1024), (5, 24, 2520), (7, 33, 77), (16, 130, 4112), (17, 64, 16)]
SHAPES += [(33, 257, 656), (64, 96, 2048), (100, 136, 1168), (130, 131, 259), (300, 72, 400)]
# Enough tiles for each width of the persistent kernel, and for several waves of them.
GPU_SHAPES = [(520, 2056, 144), (1000, 4096, 2320), (1100, 2696, 1280), (4000, 4224, 384)]
GPU_SHAPES += [(257, 16896, 272), (1030, 2050, 256), (3, 28672, 512), (128, 4096, 14336)]
GPU_SHAPES += [(1300, 2696, 400)]


def shapes(device):
    return SHAPES + (GPU_SHAPES if device == "cuda" else [])


def fp8_sum_error(device):
    """Hopper's fp8 tensor cores keep about 14 bits of a sum."""
    return 2**-11 if device == "cuda" else 2**-18


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_int8_is_exact(backend, dtype):
    for index, (m, n, k) in enumerate(shapes(backend)):
        operands = (
            random_codes((m, k), torch.int8, backend),
            random_scales(1 if index % 5 == 3 else m, 1, device=backend),
            random_codes((n, k), torch.int8, backend),
            random_scales(1 if index % 4 == 2 else n, device=backend),
            None if index % 3 == 1 else torch.randn(n, dtype=dtype, device=backend),
        )
        assert_same_bits(
            ops.scaled_matmul(*operands, out_dtype=dtype), reference.int8_matmul(*operands, dtype)
        )


@pytest.mark.parametrize("zero_point_size", [128, 2**30])
def test_zero_points_are_exact(backend, zero_point_size):
    for index, (m, n, k) in enumerate(shapes(backend)):
        operands = (
            random_codes((m, k), torch.int8, backend),
            random_scales(m, 1, device=backend),
            random_codes((n, k), torch.int8, backend),
            random_scales(n, 1, device=backend),
            torch.randn(n, device=backend),
        )
        zeros = torch.randint(-zero_point_size, zero_point_size, (m if index % 2 else 1, 1))
        zeros = zeros.int().to(backend)
        assert_same_bits(
            ops.scaled_matmul(*operands, zero_points=zeros),
            reference.int8_matmul(*operands, torch.bfloat16, zeros),
        )


@pytest.mark.parametrize("m", [1, 20])
def test_the_largest_int8_sum(backend, m):
    codes = torch.full((20, 131072), -128, dtype=torch.int8, device=backend)[:, :131071]
    one = torch.ones(1, device=backend)
    out = ops.scaled_matmul(codes[:m], one, codes, one, out_dtype=torch.float32)
    assert out.unique().tolist() == [131071 * 128 * 128]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("scaling", ["row", "block", "group", "mixed"])
def test_fp8(backend, dtype, scaling):
    for m, n, k in shapes(backend):
        groups, bands = -(-k // 128), -(-n // 128)
        a_shape, weight_shape = {
            "row": ((m, 1), (n, 1)),
            "block": ((m, groups), (bands, groups)),
            "group": ((m, groups), (n, groups)),
            "mixed": ((m, 1), (bands, groups)),
        }[scaling]
        a, weight = random_codes((m, k), FP8, backend), random_codes((n, k), FP8, backend)
        a_scales = random_scales(*a_shape, device=backend)
        weight_scales = random_scales(*weight_shape[::-1], device=backend).T
        bias = torch.randn(n, dtype=dtype, device=backend)
        out = ops.scaled_matmul(a, a_scales, weight, weight_scales, bias, out_dtype=dtype)
        operands = decode(a, a_scales), decode(weight, weight_scales)
        assert_close_product(out, *operands, bias, fp8_sum_error(backend))


@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("blocks", [False, True])
def test_weight_only(backend, dtype, code, blocks):
    for m, n, k in shapes(backend):
        x, weight = (
            torch.randn(m, k, dtype=dtype, device=backend),
            random_codes((n, k), code, backend),
        )
        scales = random_scales(
            *((-(-n // 128), -(-k // 128)) if blocks else (n, 1)), device=backend
        )
        bias = torch.randn(n, dtype=dtype, device=backend)
        out = ops.linear(x, weight, scales, bias, activations="float")
        assert_close_product(out, x, decode(weight, scales), bias)


@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("m", [1, 64, 200])
def test_every_weight_code_decodes_exactly(backend, dtype, code, m):
    values = torch.arange(256, device=backend).byte()
    weight = torch.zeros(256, 64, dtype=torch.uint8, device=backend)
    weight[values.long(), values.long() % 64] = values
    x, one = torch.ones(m, 64, dtype=dtype, device=backend), torch.ones(1, device=backend)
    expected = values.view(code).to(dtype).expand(m, -1)
    outputs = [ops.linear(x, weight.view(code), one, activations="float")]
    outputs += [ops.scaled_matmul(x.to(code), one, weight.view(code), one, out_dtype=dtype)]
    for out in outputs:
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
@pytest.mark.parametrize("m", [3, 150])
def test_strided_operands(backend, code, m):
    a, weight = random_codes((m, 320), code, backend), random_codes((40, 320), code, backend)
    a_scales, scales = random_scales(m, 2, device=backend), random_scales(40, 2, device=backend)
    bias = torch.randn(40, 2, device=backend)[:, 0]
    views = [
        lambda t: t[:, 16:131],
        lambda t: t[:, 1:257],
        lambda t: t[:, ::2],
        lambda t: t.T.contiguous().T,
        lambda t: t[:1].expand(t.shape),
    ]
    for view in views:
        operands = view(a), a_scales[:, :1], view(weight), scales[:, 1]
        out = ops.scaled_matmul(*operands, bias, out_dtype=torch.float32)
        decoded = decode(*operands[:2]), decode(*operands[2:])
        assert_close_product(out, *decoded, bias, fp8_sum_error(backend))


@pytest.mark.parametrize("mode", ["token", "static", "group"])
@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
def test_linear_is_its_quantizer_and_the_matmul(backend, code, mode):
    if (code, mode) == (torch.int8, "group"):
        pytest.skip("int8 has no block-scaled matmul")
    for m, n, k in shapes(backend):
        x = activations(m, k, device=backend)
        granularity = "block" if mode == "group" else "channel"
        weight = ops.quantize_weight(torch.randn(n, k, device=backend), code, granularity)
        bias = torch.randn(n, dtype=x.dtype, device=backend)
        scale = torch.tensor([0.3], device=backend) if mode == "static" else None
        out = ops.linear(x, *weight, bias, activations=mode, input_scale=scale)
        kernel = ops.linear_kernel(x, *weight, bias, activations=mode, input_scale=scale)
        if mode == "static":
            quantized = ops.quantize_static(x, scale, code), scale
        else:
            quantized = (ops.quantize_per_token if mode == "token" else ops.quantize_per_group)(
                x, code
            )
        if code == torch.int8:
            assert_same_bits(out, reference.int8_matmul(*quantized, *weight, bias, x.dtype))
        else:
            stays_float = backend == "cuda" and "bfloat16 x" in kernel  # a GPU with no fp8 unit
            a = x if stays_float else decode(*quantized)
            assert_close_product(out, a, decode(*weight), bias, fp8_sum_error(backend))


@pytest.mark.parametrize("mode", ["float", "token", "static"])
@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
def test_zero_and_bad_rows_stay_their_own(backend, code, mode):
    x = torch.randn(4, 64, dtype=torch.bfloat16, device=backend)
    x[2], x[0, 5], x[3, 63] = 0, float("nan"), float("inf")
    weight = ops.quantize_weight(torch.randn(24, 64, device=backend), code)
    bias = torch.randn(24, dtype=x.dtype, device=backend)
    scale = torch.tensor([0.03], device=backend) if mode == "static" else None
    out = ops.linear(x, *weight, bias, activations=mode, input_scale=scale)
    assert out.isfinite().sum(1).tolist() == [0, 24, 24, 0]
    assert torch.equal(out[2], bias)


@pytest.mark.parametrize("mode", ["float", "token", "group"])
def test_empty_and_leading_dimensions(backend, mode):
    weight = ops.quantize_weight(torch.randn(8, 32, device=backend), FP8)
    bias = torch.randn(8, device=backend)
    x = torch.randn(2, 3, 32, device=backend).transpose(0, 1)
    flat = ops.linear(x.reshape(6, 32), *weight, activations=mode)
    assert torch.equal(ops.linear(x, *weight, activations=mode), flat.view(3, 2, 8))
    assert ops.linear(x[0, 0], *weight, activations=mode).shape == (8,)
    assert ops.linear(x[:0], *weight, activations=mode).shape == (0, 2, 8)
    assert ops.linear(x, weight[0][:0], weight[1][:0], activations=mode).shape == (3, 2, 0)
    no_depth = ops.linear(x[..., :0], weight[0][:, :0], weight[1], bias, activations=mode)
    assert torch.equal(no_depth, bias.expand(3, 2, 8))


@pytest.mark.parametrize("m", [16, 2048])
@pytest.mark.parametrize("k", [3072, 4096, 14336])
@pytest.mark.parametrize(("mean", "weight_mean"), [(0, 0), (1, 0), (4, 0), (1, 0.1)])
def test_fp8_sums_err_far_less_than_quantization(cuda, m, k, mean, weight_mean):
    x = torch.randn(m, k, device=cuda) + mean
    weight = torch.randn(4096, k, device=cuda) + weight_mean
    a, b = ops.quantize_per_token(x, FP8), ops.quantize_weight(weight, FP8)
    exact = decode(*a) @ decode(*b).T
    quantization_error = (exact - x.double() @ weight.double().T).norm()
    out = ops.scaled_matmul(*a, *b, out_dtype=torch.float16)
    assert (out - exact).norm() < quantization_error / 10
