"""Norms and activations, against PyTorch in float64."""

import pytest
import torch
from torch.nn import functional

from narrowbit import ops
from op_reference import FLOATS, FP8, assert_rounded_once, assert_same_bits, decode

each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
# Between them, every number of chunks that a thread takes, with and without idle threads.
SHAPES = [(1, 1, 8), (2, 3, 584), (1, 140, 3072), (1, 135, 8200), (1, 2, 14336), (1, 1, 32768)]


def tokens(shape, dtype, device):
    """A slice of a wider and longer tensor."""
    batch, count, width = shape
    return torch.randn(batch, count + 2, width + 16, device=device).to(dtype)[:, 1:-1, 8:-8]


def assert_quantizes(call):
    floats = call(None)
    assert floats.scales is None
    for dtype in (torch.int8, FP8):
        assert_same_bits(tuple(call(dtype)), ops.quantize_per_token(floats.values, dtype))
    return floats.values


@each_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rms_norm_of_a_sum(backend, dtype, shape):
    input, branch = (tokens(shape, dtype, backend) for _ in range(2))
    options = {"weight": torch.randn(shape[2], device=backend).to(dtype), "branch": branch}
    total, _ = ops.normalize(input, "rms", 1e-5, **options)
    assert_same_bits(total, input + branch)
    out = assert_quantizes(lambda to: ops.normalize(input, "rms", 1e-5, **options, quantize=to)[1])
    exact = functional.rms_norm(total.double(), shape[2:], options["weight"].double(), 1e-5)
    assert_rounded_once(out, exact)


@each_dtype
@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
def test_layer_norm_with_modulation(backend, dtype, shape):
    input, branch = tokens(shape, dtype, backend) + 20, tokens(shape, dtype, backend)
    batch, count, width = shape
    gate, scale = torch.randn(batch, 1, 2 * width, device=backend).chunk(2, -1)
    shift = torch.randn(count, width, device=backend).half()
    weight, bias = torch.randn(2, width, device=backend).bfloat16()
    vectors = {"weight": weight, "bias": bias, "scale": scale, "shift": shift}
    total = ops.add_gated(input, branch, gate)
    assert_same_bits(total, (input.float() + gate * branch.float()).to(dtype))
    both = ops.normalize(input, "layer", 1e-6, **vectors, branch=branch, gate=gate)
    alone = ops.normalize(total, "layer", 1e-6, **vectors)
    assert alone[0] is total
    assert_same_bits((both[0], both[1].values), (total, alone[1].values))
    exact = functional.layer_norm(total.double(), [width], weight.double(), bias.double(), 1e-6)
    assert_rounded_once(alone[1].values, exact * (1 + scale.double()) + shift, slack=1e-4)


@each_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gated_silu(backend, dtype, shape):
    gate, up = tokens(shape, dtype, backend) * 4, tokens(shape, dtype, backend)
    out = assert_quantizes(lambda to: ops.activate(gate, "silu", times=up, quantize=to))
    assert_rounded_once(out, functional.silu(gate.double()) * up)


@each_dtype
@pytest.mark.parametrize("widths", [(8, 8), (200, 584), (3072, 12288)], ids=str)
@pytest.mark.parametrize("is_gated", [False, True])
def test_gelu_after_a_prefix(backend, dtype, widths, is_gated):
    count = 70 if backend == "cuda" else 3  # more rows than multiprocessors get fewer threads
    prefix, input = (tokens((2, count, width), dtype, backend) for width in widths)
    times = torch.randn_like(input) if is_gated else None
    out = assert_quantizes(
        lambda to: ops.activate(input, "gelu_tanh", times=times, prefix=prefix, quantize=to)
    )
    exact = functional.gelu(input.double(), approximate="tanh") * (times if is_gated else 1)
    assert_rounded_once(out, torch.cat([prefix.double(), exact], -1))


@pytest.mark.parametrize("kind", ["silu", "gelu_tanh"])
def test_activations_of_extreme_values(backend, kind):
    input = torch.tensor([[-1e30, -1e4, -90, -0.0, 0, 90, 1e4, 1e30]], device=backend)
    out = assert_quantizes(lambda to: ops.activate(input, kind, quantize=to))
    torch.testing.assert_close(out, input.clamp(min=0), rtol=1e-6, atol=1e-30)


def test_zeros_stay_and_nan_spoils_only_its_token(backend):
    input = torch.randn(3, 64, device=backend)
    input[0], input[1, 9] = 0, torch.nan
    for codes, scales in (
        ops.normalize(input, "rms", 1e-6, quantize=torch.int8)[1],
        ops.activate(input, "silu", quantize=torch.int8),
    ):
        assert not codes[0].any()
        assert scales.isnan().flatten().tolist() == [False, True, False]


@pytest.mark.parametrize("codes", [torch.int8, FP8], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gate_shape", [None, (1, 1), (2, 1)], ids=str)
def test_a_residual_in_the_product(backend, codes, dtype, gate_shape):
    # On Hopper these reach the persistent kernel's four tiles, each with ragged edges.
    large = [(2300, 3080, 512), (1100, 4104, 256), (770, 6152, 256), (2304, 3072, 3072)]
    large += [(550, 2696, 1280), (500, 4104, 2320), (260, 2056, 144), (1150, 3080, 512)]
    large += [(6600, 520, 1296)]  # several bands
    for count, width, depth in [(3, 40, 64), *(large if backend == "cuda" else ())]:
        a = ops.quantize_per_token(torch.randn(2, count, depth, device=backend), codes)
        weight = ops.quantize_weight(torch.randn(width, depth, device=backend), codes)
        bias = torch.randn(width, device=backend)
        gate = gate_shape and torch.randn(*gate_shape, width, device=backend)
        product = ops.scaled_matmul(*a, *weight, bias, out_dtype=dtype)
        uneven = tokens((2, count, width), dtype, backend)
        for residual in (uneven, uneven.repeat(1, 1, 2)[..., width:]):
            found = ops.scaled_matmul(*a, *weight, bias, residual=residual, gate=gate)
            assert_same_bits(found, ops.add_gated(residual, product, gate))


@pytest.mark.parametrize("codes", [torch.int8, FP8], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["silu", "gelu_tanh"])
def test_an_activation_in_the_product(backend, codes, dtype, kind):
    # Hopper's four tiles again. Past a K of 1536 an fp8 sum's bits depend on its place in a tile.
    large = [(2300, 3088, 512), (1100, 4112, 256), (770, 6160, 256), (2304, 3072, 1536)]
    large += [(550, 2704, 1280), (260, 2064, 144), (1150, 3088, 512), (50, 28688, 256)]
    large += [(1050, 28688, 128), (6600, 528, 1296)]  # outputs, then tokens, that exceed L2
    for count, width, depth in [(3, 48, 64), *(large if backend == "cuda" else ())]:
        input = torch.randn(2, count, depth, device=backend)
        input[1, 1, 0] = torch.nan
        weight = torch.randn(width, depth, device=backend) * 3 / depth**0.5
        operands = *ops.quantize_per_token(input, codes), *ops.quantize_weight(weight, codes)
        bias = torch.randn(width, device=backend)
        gates, factors = ops.scaled_matmul(*operands, bias, out_dtype=dtype).chunk(2, -1)
        for quantize in (None, codes):
            found = ops.gated_matmul(*operands, bias, kind=kind, out_dtype=dtype, quantize=quantize)
            expected = ops.activate(gates, kind, times=factors, quantize=quantize)
            assert_same_bits(found.values, expected.values)
            if quantize is not None:
                assert_same_bits(found.scales, expected.scales)


@pytest.mark.parametrize("depth", [1664, 4096])
def test_long_fp8_sums_are_gated(cuda, depth):
    a = ops.quantize_per_token(torch.randn(1100, depth, device=cuda), FP8)
    weight = ops.quantize_weight(torch.randn(4112, depth, device=cuda) / depth**0.5, FP8)
    gates, factors = (decode(*a) @ decode(*weight).T).chunk(2, -1)
    exact = torch.nn.functional.silu(gates) * factors
    found = ops.gated_matmul(*a, *weight, out_dtype=torch.float16).values
    # A tenth of the error that quantizing to fp8 makes, in each token and in each channel.
    for axis in (0, 1):
        assert ((found - exact).norm(dim=axis) < 0.004 * exact.norm(dim=axis)).all()


@pytest.mark.parametrize("rows", [0, 17, 24, 65552])
def test_a_gated_weight_needs_two_halves_of_whole_chunks(device, rows):
    a, weight = (ops.quantize_per_token(torch.ones(n, 16, device=device)) for n in (2, rows))
    with pytest.raises(ValueError, match=r"gated_matmul: `weight`.* multiple of 16, up to 65536"):
        ops.gated_matmul(*a, *weight)


def test_a_gated_product_names_an_input_of_four_dimensions():
    a, weight = (ops.quantize_per_token(torch.ones(shape)) for shape in [(1, 2, 3, 16), (16, 16)])
    with pytest.raises(ValueError, match=r"`a` has shape \[1, 2, 3, 16\], but needs 1 to 3 dim"):
        ops.gated_matmul(*a, *weight)


def test_no_tokens(device):
    input = torch.zeros(2, 0, 16, device=device)
    total, (codes, scales) = ops.normalize(input, "rms", 1e-6, branch=input, quantize=FP8)
    assert (total.shape, codes.shape, scales.shape) == ((2, 0, 16), (2, 0, 16), (2, 0, 1))
    assert ops.activate(input, "silu", prefix=input).values.shape == (2, 0, 32)


def test_compiles_without_graph_breaks(device):
    def block(input, weight):
        total, normed = ops.normalize(input, "layer", 1e-6, weight=weight, branch=input)
        return ops.add_gated(total, total), *ops.activate(normed.values, "silu", quantize=FP8)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (2, 7):
        operands = torch.randn(count, 32, device=device), torch.randn(32, device=device)
        assert_same_bits(compiled(*operands), block(*operands))


X = torch.zeros(2, 3, 16)
PRODUCT = (*ops.quantize_per_token(X), *ops.quantize_weight(torch.zeros(16, 16)))
ERRORS = {
    "`gate` needs a `residual`": lambda: ops.scaled_matmul(*PRODUCT, gate=X),
    "`residual` has shape": lambda: ops.scaled_matmul(*PRODUCT, residual=X[:1]),
    "a multiple of 8": lambda: ops.normalize(X[..., :12], "rms", 1e-6),
    "up to 32768": lambda: ops.activate(torch.zeros(1, 32768), "silu", prefix=X[0, :1]),
    "a last stride of 2": lambda: ops.activate(X[..., ::2], "silu"),
    "`kind` is 'relu'": lambda: ops.activate(X, "relu"),
    "`quantize` is torch.uint8": lambda: ops.activate(X, "silu", quantize=torch.uint8),
    "`times` has dtype float16": lambda: ops.activate(X, "silu", times=X.half()),
    "`prefix` has shape": lambda: ops.activate(X, "silu", prefix=X[:1]),
    "`scale` has shape": lambda: ops.normalize(X, "rms", 1e-6, scale=X[:, 0]),
    "`gate` needs a `branch`": lambda: ops.normalize(X, "rms", 1e-6, gate=X),
    "`eps` is negative": lambda: ops.normalize(X, "rms", -1.0),
    "`branch` has shape": lambda: ops.add_gated(X, X[:1]),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_arguments(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


def test_misaligned_rows_are_refused_on_a_gpu(cuda):
    with pytest.raises(ValueError, match="misaligned rows"):
        ops.activate(torch.zeros(2, 17, device=cuda)[:, :16], "silu")


def test_gradients_are_refused():
    with pytest.raises(RuntimeError, match="`weight` requires a gradient"):
        ops.normalize(X, "rms", 1e-6, weight=torch.ones(16, requires_grad=True))
