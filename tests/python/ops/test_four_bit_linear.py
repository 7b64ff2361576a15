"""`linear_4bit` on every kernel: exactly where the arithmetic allows, and else against float64."""

import dataclasses
import itertools

import pytest
import torch

import four_bit_reference as reference
from four_bit_reference import (
    KINDS,
    assert_close_product,
    kinds_for,
    random_weight,
    with_each_tensor,
)
from guarded_memory import GuardedAllocations, among_nans
from narrowbit import ops
from narrowbit.ops import _four_bit_linear
from op_reference import FLOATS, activations, assert_same_bits

# Either side of the counts at which kernels or their tiles change.
ROWS = [1, 2, 7, 8, 9, 16, 17, 32, 33, 64, 65, 128, 200, 600]
FEW_ROWS = [1, 9, 33, 200]
MAIN_KINDS = ["nf4-nested", "fp4", "int4-bf16", "int4-fp16-zeros"]

# Outputs, inputs and block size.
SHAPES = [
    (1, 1, 64),
    (3, 43, 64),  # odd rows start in the middle of a byte
    (70, 333, 32),
    (33, 24, 64),  # a block spans three rows
    (40, 200, 64),
    (17, 32, 32),
    (72, 96, 32),
    (72, 96, 64),  # every other row starts in the middle of a block
    (1, 128, 128),
    (136, 192, 64),
    (40, 1216, 128),  # only pairs of chunks are sure to share a scale
    (80, 384, 128),
    (131, 256, 32),
    (64, 512, 64),  # nested scales change between rows
    (65, 576, 64),  # and inside them
    (24, 768, 256),
    (40, 256, 1024),
    (9, 1536, 512),
    (16, 1280, 2048),
    (7, 4096, 4096),
    (12, 4128, 32),
]
GPU_SHAPES = [
    (4096, 4096, 64),
    (4096, 4096, 128),
    (1000, 14336, 64),
    (1001, 14336, 128),
    (28672, 1024, 64),
    (17001, 640, 128),
    (17001, 1216, 64),
    (9001, 4384, 32),  # both sides long, and neither shared out evenly
    (6200, 8960, 128),
    (2056, 2080, 32),
    (576, 1536, 64),
    (264, 8192, 1024),
    (515, 4099, 64),
    (6144, 1024, 64),
    (4100, 2080, 32),
    (8000, 544, 32),
]


@pytest.fixture(autouse=True)
def _always_our_kernels(monkeypatch):
    """C++ callers get them for any number of rows, where Python may turn to PyTorch's product."""
    monkeypatch.setattr(_four_bit_linear, "_FEW_ROWS", 2**31)


class Integers:
    """Small integers times dyadic weights: fp32 holds every partial sum, in any order."""

    weight_options = ("exact_scales", "exact_codes")

    @staticmethod
    def inputs(rows, columns, dtype, device):
        return torch.randint(-2, 3, (rows, columns), device=device).to(dtype)

    @staticmethod
    def bias(size, dtype, device):
        return torch.randint(-50, 50, (size,), device=device).to(dtype)

    @staticmethod
    def wrong(actual, x, values, bias):
        exact = x.double() @ values.T + (0.0 if bias is None else bias.double())
        assert actual.shape == exact.shape
        return actual != exact.float().to(x.dtype)


class OneHot(Integers):
    """Each row picks one column of the weight, so every entry of the table shows as it is."""

    weight_options = ("exact_scales",)

    @staticmethod
    def inputs(rows, columns, dtype, device):
        x = torch.zeros(rows, columns, dtype=dtype, device=device)
        return x.scatter_(1, torch.randint(columns, (rows, 1), device=device), -2)

    @staticmethod
    def bias(size, dtype, device):
        return None


class Gaussian:
    weight_options = ()

    @staticmethod
    def inputs(rows, columns, dtype, device):
        sizes = torch.randn(rows, 1, device=device).exp()
        return (torch.randn(rows, columns, device=device) * sizes).to(dtype)

    @staticmethod
    def bias(size, dtype, device):
        return torch.randn(size, device=device).to(dtype)

    @staticmethod
    def wrong(actual, x, values, bias):
        return reference.product_excess(actual, x, values, bias) > 1


def sweep(data, shape, device, kinds=None, rows=ROWS, layout=None, shift=0, **options):
    """Fails with every wrong case, since their pattern points to the fault.

    A GPU runs each row count with each kind and dtype. A CPU takes the row counts in turns.
    """
    n, k, block_size = shape
    options |= dict.fromkeys(data.weight_options, True)
    turns, failures = itertools.count(), []
    for kind in kinds or kinds_for(k, block_size):
        stored = random_weight(kind, (n, k), block_size, device, **options)
        values = reference.dequantize(stored).double()
        stored = with_each_tensor(stored, among_nans)
        for dtype in FLOATS:
            counts = rows if device == "cuda" else [rows[5 * next(turns) % len(rows)]]
            for m in counts:
                x = among_nans(data.inputs(m, k, dtype, device))
                bias = data.bias(n, dtype, device) if torch.rand(()) < 0.5 else None
                x, weight, bias = layout(x, stored, bias) if layout else (x, stored, bias)
                with GuardedAllocations(shift):
                    actual = ops.linear_4bit(x, weight, bias)
                assert actual.dtype == dtype
                wrong = data.wrong(actual, x, values, bias).nonzero()
                if len(wrong):
                    failures.append(
                        f"{kind}, {dtype}, {m} rows, {'no ' * (bias is None)}bias, "
                        f"{ops.linear_4bit_kernel(x, weight)}: {len(wrong)} of {m * n} wrong, "
                        f"from {wrong.amin(0).tolist()} to {wrong.amax(0).tolist()}"
                    )
    if failures:
        shown = failures[:: len(failures) // 12 + 1]
        pytest.fail("\n".join([f"{len(failures)} cases are wrong, among them", *shown]), False)


each_data = pytest.mark.parametrize("data", [Integers, OneHot, Gaussian])


@each_data
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_small_layers(backend, shape, data):
    sweep(data, shape, backend)


@pytest.mark.parametrize("backend", ["cuda", "cuda-sm80"], indirect=True)
@pytest.mark.parametrize("data", [Integers, Gaussian])
@pytest.mark.parametrize("shape", GPU_SHAPES, ids=str)
def test_large_layers(backend, shape, data):
    sweep(data, shape, backend)


@pytest.mark.parametrize("backend", ["cuda", "cuda-sm80"], indirect=True)
@pytest.mark.parametrize("shape", [(4096, 4096, 64), (1160, 1152, 128)], ids=str)
def test_thousands_of_rows(backend, shape):
    sweep(Integers, shape, backend, MAIN_KINDS, rows=[257, 1024, 4099])


@pytest.mark.parametrize("backend", ["cuda", "cuda-sm80"], indirect=True)
@pytest.mark.parametrize("shape", [(70, 333, 32), (1160, 1152, 128)], ids=str)
def test_many_rows_through_pytorchs_product(backend, shape, monkeypatch, fp32_sums):
    monkeypatch.undo()
    x = torch.ones(4099, shape[1], dtype=torch.bfloat16, device=backend)
    assert "PyTorch" in ops.linear_4bit_kernel(x, random_weight("nf4", shape[:2], 64, backend))
    sweep(Gaussian, shape, backend, rows=[33, 4099])


def test_a_long_sum(backend):
    sweep(Integers, (10, 14336, 128), backend, MAIN_KINDS, rows=[1, 2, 17])


@pytest.mark.parametrize("nested_block_size", [1, 2, 32, 4096])
def test_other_nested_block_sizes(backend, nested_block_size):
    kinds = ["nf4-nested", "fp4-nested"]
    sweep(Integers, (72, 1280, 64), backend, kinds, FEW_ROWS, nested_block_size=nested_block_size)


def shifted(field, shift):
    def layout(x, weight, bias):
        part = getattr(weight, field)
        if part is not None:
            weight = dataclasses.replace(weight, **{field: among_nans(part, shift)})
        return x, weight, bias

    return layout


def padded_rows(x, gap):
    wide = x.new_full((len(x), x.shape[1] + gap), torch.nan)
    return wide[:, :-gap].copy_(x)


LAYOUTS = {
    "input+1": lambda x, *layer: (among_nans(x, 1), *layer),
    "input+4": lambda x, *layer: (among_nans(x, 4), *layer),
    "rows-1-apart": lambda x, *layer: (padded_rows(x, 1), *layer),
    "rows-64-apart": lambda x, *layer: (padded_rows(x, 64), *layer),
    "column-major": lambda x, *layer: (x.T.contiguous().T, *layer),
    "one-row-expanded": lambda x, *layer: (x[:1].expand_as(x), *layer),
    "codes+1": shifted("codes", 1),
    "codes+2": shifted("codes", 2),
    "codes+8": shifted("codes", 8),
    "scales+1": shifted("scales", 1),
    "scales+2": shifted("scales", 2),
    "zero-points+1": shifted("zero_points", 1),
    "nested-table+1": shifted("nested_table", 1),
    "nested-scales+1": shifted("nested_scales", 1),
    "bias+1": lambda x, weight, bias: (x, weight, None if bias is None else among_nans(bias, 1)),
    "fp32-bias": lambda x, weight, bias: (x, weight, None if bias is None else bias.float()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_misaligned_and_strided_operands(backend, layout):
    sweep(Integers, (72, 512, 64), backend, MAIN_KINDS, FEW_ROWS, LAYOUTS[layout])


def test_a_misaligned_output(backend):
    sweep(Integers, (72, 512, 64), backend, MAIN_KINDS, FEW_ROWS, shift=1)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_one_row_at_a_time_reads_out_the_whole_weight(backend, kind):
    weight = random_weight(kind, (24, 256), 64, backend, exact_scales=True)
    picks = torch.eye(256, dtype=torch.bfloat16, device=backend)
    columns = torch.stack([ops.linear_4bit(pick, weight) for pick in picks], 1)
    assert torch.equal(columns, reference.dequantize(weight).bfloat16())


@pytest.mark.parametrize("format", reference.FORMATS)
def test_a_quantized_layer_is_near_the_float_one(backend, format):
    w, x = torch.randn(96, 512, device=backend) / 50, activations(2, 3, 512, device=backend)
    weight = ops.quantize_4bit(w, format, nested=format != "int4")
    for view in (x, x.transpose(0, 1), x[0, 0]):
        actual = ops.linear_4bit(view, weight)
        assert_close_product(actual, view, reference.dequantize(weight))
        exact = view.float() @ w.T
        assert (actual - exact).norm() < 0.16 * exact.norm()


@pytest.mark.parametrize("kind", ["nf4", "int4-bf16-zeros"])
@pytest.mark.parametrize("exponent", [-60, 60])
def test_bf16_keeps_its_range(backend, kind, exponent):
    weight = random_weight(kind, (40, 256), 64, backend)
    weight = dataclasses.replace(weight, scales=weight.scales * 2.0**exponent)
    for m in FEW_ROWS:
        x = Gaussian.inputs(m, 256, torch.bfloat16, backend) * 2.0**-exponent
        assert_close_product(ops.linear_4bit(x, weight), x, reference.dequantize(weight))


@pytest.mark.parametrize("format", reference.FORMATS)
def test_fp16_partial_sums_may_pass_its_range(backend, format):
    """The two halves of each row cancel, after each has added up to far more than 65504."""
    weight = ops.quantize_4bit(torch.full((16, 2048), 7.5, device=backend), format)
    for m in FEW_ROWS:
        x = torch.full((m, 2048), 1024.0, dtype=torch.float16, device=backend)
        x[:, 1024:] = -1024
        assert not ops.linear_4bit(x, weight).any()


@pytest.mark.parametrize("columns", [43, 96, 320, 1024])
def test_a_nan_or_infinite_input_spoils_only_its_row(backend, columns):
    kinds = [kind for kind in MAIN_KINDS if kind in kinds_for(columns, 32)]
    for kind, m in itertools.product(kinds, [2, 9, 33, 200]):
        weight = random_weight(kind, (24, columns), 32, backend)
        x = activations(m, columns, device=backend)
        clean = ops.linear_4bit(x, weight)
        x[1::4, 0], x[3::4, -1] = torch.nan, torch.inf
        actual = ops.linear_4bit(x, weight)
        assert not actual[1::2].isfinite().any()
        assert_same_bits(actual[::2], clean[::2])


@pytest.mark.parametrize("columns", [43, 96, 320, 1024])
def test_a_nan_scale_spoils_only_the_channels_of_its_block(backend, columns):
    kinds = [kind for kind in ("nf4", "int4-fp16-zeros") if kind in kinds_for(columns, 64)]
    for kind, m in itertools.product(kinds, FEW_ROWS):
        weight = random_weight(kind, (24, columns), 64, backend)
        x = activations(m, columns, device=backend)
        clean = ops.linear_4bit(x, weight)
        # The first block of one row and the last of another, which their neighbours' tiles reach.
        weight.scales.view(-1)[[6 * columns // 64, (18 * columns - 1) // 64]] = torch.nan
        spoiled = reference.dequantize(weight).isnan().any(1)
        actual = ops.linear_4bit(x, weight)
        assert actual[:, spoiled].isnan().all()
        assert_same_bits(actual[:, ~spoiled], clean[:, ~spoiled])


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_a_row_of_zeros_gives_the_bias(backend, kind):
    weight, x = random_weight(kind, (24, 64), 64, backend), activations(4, 64, device=backend)
    bias = torch.randn(24, device=backend).bfloat16()
    x[2] = 0
    assert_same_bits(ops.linear_4bit(x, weight, bias)[2], bias)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 64), (3, 0, 64), (3, 8, 0), (700, 8, 0)])
def test_empty_shapes(device, kind, m, n, k):
    weight, x = random_weight(kind, (n, k), 64, device), torch.ones(m, k, device=device).half()
    bias = torch.randn(n, device=device).half()
    assert_same_bits(ops.linear_4bit(x, weight, bias), bias.expand(m, n))
    assert_same_bits(ops.linear_4bit(x, weight), x.new_zeros(m, n))


@pytest.mark.parametrize("backend", ["cuda", "cuda-sm80"], indirect=True)
@pytest.mark.parametrize("kind", ["nf4-nested", "int4-bf16"])
def test_a_split_sum_is_the_same_on_every_call(backend, kind):
    weight = random_weight(kind, (1024, 14336), 128, backend)
    for m in (1, 16, 32, 128):
        x = activations(m, 14336, device=backend)
        results = torch.stack([ops.linear_4bit(x, weight) for _ in range(50)])
        assert_same_bits(results, results[:1].expand_as(results))
