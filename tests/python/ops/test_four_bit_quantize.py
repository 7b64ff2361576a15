"""4-bit quantization and its inverse, bit for bit."""

import dataclasses
import hashlib
import itertools

import pytest
import torch

import four_bit_reference as reference
from four_bit_reference import (
    BLOCK_SIZES,
    FORMATS,
    KINDS,
    random_weight,
    tensors_of,
    with_each_tensor,
)
from guarded_memory import GuardedAllocations, among_nans
from narrowbit import ops
from op_reference import FLOATS, activations, assert_same_bits

TABLE_FORMATS = ["nf4", "fp4"]


def assert_same_tensor(actual, expected):
    assert (actual.format, tuple(actual.shape), actual.block_size) == (
        expected.format,
        expected.shape,
        expected.block_size,
    )
    assert tensors_of(actual).keys() == tensors_of(expected).keys()
    assert_same_bits(tuple(tensors_of(actual).values()), tuple(tensors_of(expected).values()))


def check_quantize(x, format, block_size=64, nested=False, scale_dtype=None, shift=0):
    with GuardedAllocations(shift):
        actual = ops.quantize_4bit(
            x, format, block_size=block_size, nested=nested, scale_dtype=scale_dtype
        )
    expected = reference.quantize(x, format, block_size, scale_dtype)
    if nested:
        mean = expected.scales.double().mean().item()
        assert actual.nested_offset.item() == pytest.approx(mean, rel=2**-22, abs=2**-149)
        expected = reference.nest(expected, actual.nested_offset)
    assert_same_tensor(actual, expected)
    return actual


def check_dequantize(tensor, shift=0):
    expected = reference.dequantize(with_each_tensor(tensor, torch.Tensor.cpu))
    for dtype in FLOATS:
        with GuardedAllocations(shift):
            actual = ops.dequantize_4bit(tensor, dtype)
        assert_same_bits(actual, expected.to(dtype))


def varied(shape, dtype, device):
    """Every run of 32 values has a size of its own, so no two blocks share a scale."""
    count = torch.Size(shape).numel()
    return (
        activations(count // 32 + 1, 32, dtype=dtype, device=device).flatten()[:count].view(shape)
    )


def test_the_reference_has_the_published_nested_table():
    digest = hashlib.sha256(reference.NESTED_TABLE.numpy().tobytes()).hexdigest()
    assert digest == "e732639a65f497b4ad684bb166a4467708255edd5207757de8b8f0c7e1fda89c"


@pytest.mark.parametrize("format", FORMATS)
def test_tables_are_as_stored(device, format):
    without_negative_zero = reference.TABLES[format] + 0.0
    assert_same_bits(ops.table_4bit(format, device), without_negative_zero)


@pytest.mark.parametrize("format", TABLE_FORMATS)
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_table_formats_at_every_block_size(backend, format, block_size):
    shapes = [(1,), (block_size - 1,), (3, block_size), (2 * block_size + 1,), (7, 3, 433)]
    for shape, dtype in itertools.product(shapes, FLOATS):
        x = among_nans(varied(shape, dtype, backend))
        check_quantize(x, format, block_size, nested=dtype == torch.bfloat16)


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_int4_at_every_block_size_and_scale_dtype(backend, block_size):
    for dtype, scale_dtype in itertools.product(FLOATS, [None, *FLOATS]):
        shape = (1, block_size) if scale_dtype is None else (3, max(3 * block_size, 1024))
        x = among_nans(varied(shape, dtype, backend))
        check_quantize(x, "int4", block_size, scale_dtype=scale_dtype)


@pytest.mark.parametrize("format", FORMATS)
def test_enough_values_for_many_threads(backend, format):
    rows = 4099 if backend == "cuda" else 67
    x = varied((rows, 4096 if format == "int4" else 4095), torch.bfloat16, backend)
    check_dequantize(check_quantize(x, format, 32, nested=format != "int4"))


@pytest.mark.parametrize("blocks", [1, 2, 255, 256, 257, 1025])
def test_nested_scales_in_whole_and_short_runs(backend, blocks):
    x = varied((blocks * 32 - 5,), torch.float32, backend)
    check_dequantize(check_quantize(x, "nf4", 32, nested=True))


def with_neighbours(values):
    return torch.cat([values.nextafter(values - 1), values, values.nextafter(values + 1)])


@pytest.mark.parametrize("format", TABLE_FORMATS)
def test_thresholds_and_the_floats_beside_them(backend, format):
    units = with_neighbours(reference.THRESHOLDS[format])
    units = torch.cat([units, -units, torch.tensor([0.0, -0.0, 1e-30, -1e-30, 1.0])])
    block = torch.cat([units, torch.zeros(128 - len(units))])
    # Sizes that are not powers of two tell x * (1 / amax) from x / amax.
    x = block * torch.cat([torch.tensor([1.0, 2.0**-20]), torch.rand(62) + 0.5])[:, None]
    check_quantize(x.to(backend), format, 128)


def test_known_codes_and_their_order_in_memory(backend):
    ties = reference.THRESHOLDS
    x = torch.tensor([1.0, -1.0, ties["nf4"][7], ties["nf4"][0], 0.5], device=backend)
    assert ops.quantize_4bit(x, "nf4").codes.tolist() == [[0xF0], [0x70], [0xC7]]
    x = torch.tensor([1.0, -0.5, -ties["fp4"][1], -1e-6, 0.25], device=backend)
    assert ops.quantize_4bit(x, "fp4").codes.tolist() == [[0x3D], [0x98], [0x70]]
    x = torch.zeros(1, 32, device=backend)
    x[0, :8] = torch.tensor([-7.5, 7.5, 0.5, 1.5, 2.5, -0.5, 0.6, -0.6])
    assert ops.quantize_4bit(x, "int4", block_size=32).codes[0, 0].item() == 0x798AA8F0


@pytest.mark.parametrize("scale_dtype", FLOATS, ids=str)
def test_int4_ties_and_the_floats_beside_them(backend, scale_dtype):
    steps = torch.cat([with_neighbours(torch.arange(-6.5, 7)), torch.tensor([7.5, -7.5])])
    sizes = torch.cat([torch.ones(1), torch.rand(63) + 0.5]).to(scale_dtype).float()
    x = torch.cat([steps, torch.zeros(64 - len(steps))]) * sizes[:, None]
    check_quantize(x.to(backend), "int4", scale_dtype=scale_dtype)


def test_a_tie_between_nested_codes_takes_the_even_one(backend):
    borders = reference.NESTED_BORDERS[:30]
    scales = 1 + torch.cat([with_neighbours(borders), torch.tensor([-1.0])])
    scales = torch.cat([scales, 2 - scales])  # a mean of 1, and none further than 1 from it
    nested = check_quantize(scales[:, None].expand(-1, 32).to(backend), "nf4", 32, nested=True)
    assert nested.scales[30:60].tolist() == [index + index % 2 for index in range(30)]


def test_equal_scales_are_held_by_the_offset_alone(backend):
    nested = check_quantize(torch.full((300, 64), -0.375, device=backend), "nf4", nested=True)
    assert nested.scales.unique().tolist() == [127]
    assert ops.dequantize_4bit(nested).unique().tolist() == [-0.375]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zero_subnormal_and_huge_blocks(backend, format, dtype):
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps
    sizes = [0, smallest, 9 * smallest, info.tiny / 8, info.tiny / 2, info.tiny, 1, info.max]
    x = (2 * torch.rand(8, 64).double() - 1) * torch.tensor(sizes, dtype=torch.float64)[:, None]
    x[-1, 5] = -info.max
    x = x.to(backend, dtype)
    check_dequantize(check_quantize(x, format))
    if format != "int4":
        values = ops.dequantize_4bit(check_quantize(x[:-1], format, nested=True))
        assert not values[0].any()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("block_size", [32, 64, 512, 4096])
def test_nan_and_infinity_spoil_only_their_blocks(backend, format, block_size):
    for dtype in FLOATS:
        x = varied((7, block_size), dtype, backend)
        clean = reference.dequantize(reference.quantize(x, format, block_size))
        x[1, 0], x[3, -1], x[5, 17] = torch.nan, torch.inf, -torch.nan
        tensor = ops.quantize_4bit(x, format, block_size=block_size)
        values = ops.dequantize_4bit(tensor)
        assert not tensor.scales.flatten()[1::2].isfinite().any()
        assert not values[1::2].isfinite().any()
        assert_same_bits(values[::2], clean[::2])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_and_infinity_spoil_only_their_run_of_nested_scales(backend, bad):
    x = torch.randn(3, 256, 32, device=backend)
    x[1, 7, 3] = bad
    values = ops.dequantize_4bit(ops.quantize_4bit(x, "nf4", block_size=32, nested=True))
    assert not values[1, 7].isfinite().any()
    assert (values[::2] - x[::2]).norm() < 0.1 * x[::2].norm()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shift", [1, 2, 4])
def test_misaligned_inputs_and_outputs(backend, format, shift):
    for dtype, block_size in zip(FLOATS, (32, 1024, 128), strict=True):
        x = varied((5, 2048), dtype, backend)
        nested = format != "int4" and block_size == 32
        check_quantize(among_nans(x, shift), format, block_size, nested)
        check_quantize(x, format, block_size, nested, shift=shift)


@pytest.mark.parametrize("format", FORMATS)
def test_strided_inputs_are_read_in_row_major_order(device, format):
    x = varied((64, 128), torch.bfloat16, device)
    for view in (x[::2], x[:, 64:], x[:, ::2], x.T, x[:1].expand(3, -1), x._neg_view()):
        check_quantize(view, format, nested=format != "int4")


def test_the_last_block_may_hold_one_value(backend):
    x = torch.randn(3, 43, device=backend)
    scales = check_quantize(x, "nf4").scales
    assert scales.tolist()[2:] == [abs(x[2, 42].item())]


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_at_every_block_size(backend, kind):
    for block_size in BLOCK_SIZES:
        shapes = [(1, block_size), (11, max(3 * block_size, 512) if block_size < 1024 else 4096)]
        if not kind.startswith("int4"):
            shapes = [(1,), (3, block_size), (7, 3, 433)]
        for shape in shapes:
            tensor = random_weight(kind, shape, block_size, backend)
            check_dequantize(with_each_tensor(tensor, among_nans))


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_misaligned_tensors(backend, kind):
    tensor = random_weight(kind, (19, 1024), 64, backend)
    for shift in (1, 2, 4):
        check_dequantize(with_each_tensor(tensor, lambda part: among_nans(part, shift)))  # noqa: B023
        check_dequantize(tensor, shift)


@pytest.mark.parametrize("nested_block_size", [1, 2, 32, 64, 256, 4096])
def test_dequantize_uses_the_stored_nested_table_and_block_size(backend, nested_block_size):
    tensor = random_weight(
        "nf4-nested", (41, 1001), 32, backend, nested_block_size=nested_block_size
    )
    check_dequantize(tensor)


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int4-fp32-zeros"])
def test_dequantize_rounds_once_over_the_whole_range(backend, kind):
    tensor = random_weight(kind, (16, 1024), 64, backend)
    sizes = torch.logspace(-44, 38, 256).view_as(tensor.scales).to(backend)
    check_dequantize(dataclasses.replace(tensor, scales=sizes * torch.randn_like(sizes).sign()))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dequantize_into_a_given_output(backend, dtype):
    tensor = random_weight("nf4-nested", (5, 43), 64, backend)
    with GuardedAllocations(1):
        out = torch.empty(5, 43, dtype=dtype, device=backend)
        assert ops.dequantize_4bit(tensor, dtype, out=out) is out
    assert_same_bits(out, reference.dequantize(tensor).to(dtype))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(0, 64), (3, 0)], ids=str)
def test_empty_tensors(device, format, shape):
    tensor = ops.quantize_4bit(torch.empty(shape, device=device), format, nested=format != "int4")
    assert (tensor.codes.numel(), tensor.scales.numel()) == (0, 0)
    assert tensor.nested_offset is None or tensor.nested_offset.item() == 0
    assert_same_bits(ops.dequantize_4bit(tensor, torch.float16), torch.empty(shape).half())


def test_a_tensor_of_no_dimensions(device):
    tensor = check_quantize(torch.tensor(-2.5, device=device), "nf4")
    assert_same_bits(ops.dequantize_4bit(tensor), torch.tensor(-2.5))
