"""`grouped_matmul`, expert by expert against plain PyTorch."""

import re

import pytest
import torch

from narrowbit import ops
from narrowbit.ops import _core
from op_reference import (
    FLOATS,
    FP8,
    assert_grouped_product,
    assert_same_bits,
    is_poisoned,
    poisoned,
    random_codes,
    random_scales,
)

# Tokens, routes, experts, N and K: either side of each tile's edge, and rows that no 16-byte load
# can take.
SHAPES = [(1, 1, 1, 1, 1), (1, 8, 128, 64, 256), (5, 2, 4, 24, 2520), (7, 3, 5, 33, 77)]
SHAPES += [(15, 1, 1, 63, 16), (16, 2, 2, 128, 384), (17, 1, 1, 65, 144), (33, 4, 8, 256, 656)]
SHAPES += [(65, 2, 2, 127, 128), (129, 3, 3, 130, 259), (300, 2, 3, 72, 400), (1100, 2, 2, 8, 32)]
GPU_SHAPES = [(16, 8, 128, 1536, 2048), (4096, 8, 128, 1536, 2048), (32768, 1, 128, 2048, 768)]
GPU_SHAPES += [(1000, 2, 8, 1000, 4112), (70001, 1, 3, 136, 64), (777, 6, 4096, 16, 32)]
each_code = pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)


def shapes(device):
    return SHAPES + (GPU_SHAPES if device == "cuda" else [])


def operands(shape, code, device, scaling="channel", bias_dtype=torch.float32):
    tokens, routes, experts, n, k = shape
    groups, bands = -(-k // 128), -(-n // 128)
    token_scales, weight_scales = {
        "channel": (1, (n, 1)),
        "expert": (1, (1, 1)),
        "block": (groups, (bands, groups)),
        "group": (groups, (n, groups)),
    }[scaling]
    return {
        "a": random_codes((tokens, k), code, device),
        "a_scales": random_scales(tokens, token_scales, device=device),
        "weight": random_codes((experts, n, k), code, device),
        "weight_scales": random_scales(experts, *weight_scales, device=device),
        "expert_ids": torch.randint(experts, (tokens, routes), device=device),
        "bias": bias_dtype and torch.randn(experts, n, dtype=bias_dtype, device=device),
    }


def run_and_check(given, dtype=None):
    assert_grouped_product(ops.grouped_matmul(**given, out_dtype=dtype), **given)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_int8_is_exact(backend, dtype):
    for index, shape in enumerate(shapes(backend)):
        scaling = "expert" if index % 4 == 2 else "channel"
        given = operands(shape, torch.int8, backend, scaling, None if index % 3 == 1 else dtype)
        if index % 5 == 3:
            given["a_scales"] = given["a_scales"][0]
        if index % 2:
            given["expert_ids"] = given["expert_ids"].int()
        run_and_check(given, dtype)


def test_int8_equals_scaled_matmul(backend):
    given = operands((40, 2, 3, 72, 160), torch.int8, backend)
    out = ops.grouped_matmul(**given)
    for expert in range(3):
        weight = (given[name][expert] for name in ("weight", "weight_scales", "bias"))
        dense = ops.scaled_matmul(given["a"], given["a_scales"], *weight)
        tokens, routes = (given["expert_ids"] == expert).nonzero(as_tuple=True)
        assert_same_bits(out[tokens, routes], dense[tokens])


@pytest.mark.parametrize("scaling", ["channel", "expert", "block", "group"])
def test_fp8(backend, scaling):
    for index, shape in enumerate(shapes(backend)):
        given = operands(shape, FP8, backend, scaling, None if index % 2 else torch.bfloat16)
        run_and_check(given, FLOATS[index % 3])


@each_code
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("scaling", ["channel", "block"])
def test_weight_only(backend, code, dtype, scaling):
    for shape in SHAPES + (GPU_SHAPES[:1] + GPU_SHAPES[3:4] if backend == "cuda" else []):
        given = operands(shape, code, backend, scaling)
        given |= {"a": torch.randn(given["a"].shape, device=backend).to(dtype), "a_scales": None}
        out = ops.grouped_matmul(**given)
        assert out.dtype == dtype
        assert_grouped_product(out, **given)


ROUTINGS = {
    "one expert takes all": lambda ids: torch.full_like(ids, 3),
    "the first and last are empty": lambda ids: ids.clamp(2, 5),
    "every other one is empty": lambda ids: ids | 1,
    "sorted": lambda ids: ids.flatten().sort().values.view_as(ids),
    "some out of range": lambda ids: ids * 2 - 4,
    "all out of range": lambda ids: torch.full_like(ids, 8),
    "valid in their low 32 bits": lambda ids: ids + (ids % 2 << 32),
    "one for each row": lambda ids: ids[:, 0],
}


@each_code
@pytest.mark.parametrize("routing", ROUTINGS)
def test_uneven_routing(backend, code, routing):
    for tokens in (3, 64, 257):
        given = operands((tokens, 2, 8, 72, 160), code, backend)
        given["expert_ids"] = ROUTINGS[routing](given["expert_ids"])
        run_and_check(given)


@pytest.mark.parametrize("tokens", [2, 150])
def test_a_padded_output_is_written_whole_and_no_further(backend, tokens):
    given = operands((tokens, 2, 4, 40, 96), torch.int8, backend)
    given["expert_ids"] -= 1
    for columns in (slice(8, 48), slice(3, 43), slice(0, 80, 2)):
        memory = poisoned((2 * tokens + 2, 88), torch.bfloat16, backend)
        out = memory[1:-1, columns]
        order = ("a", "a_scales", "expert_ids", "weight", "weight_scales", "bias")
        _core.grouped_matmul(*(given[name] for name in order), out)
        assert_grouped_product(out.reshape(tokens, 2, 40), **given)
        out.copy_(poisoned(out.shape, out.dtype, backend))
        assert is_poisoned(memory)


@pytest.mark.parametrize("tokens", [3, 150])
def test_nan_stays_with_its_token_and_its_expert(backend, tokens):
    given = operands((tokens, 2, 4, 72, 160), FP8, backend)
    given["a"].view(torch.uint8)[1, 0] = 0x7F
    given["weight"].view(torch.uint8)[2, :, 0] = 0x7F
    expected = given["expert_ids"] == 2
    expected[1] = True
    assert torch.equal(ops.grouped_matmul(**given).isnan(), expected[..., None].expand(-1, -1, 72))


def test_empty_operands(backend):
    for shape in [(0, 2, 4, 8, 64), (3, 0, 4, 8, 64), (3, 2, 4, 0, 64)]:
        given = operands(shape, torch.int8, backend)
        out = ops.grouped_matmul(**given)
        assert (out.shape, out.dtype) == ((*shape[:2], shape[3]), torch.bfloat16)
        assert ops.grouped_matmul_kernel(**given) == "none"
    given = operands((3, 2, 4, 8, 0), torch.int8, backend)
    out = ops.grouped_matmul(**given, out_dtype=torch.float32)
    assert torch.equal(out, given["bias"][given["expert_ids"]])


def layouts_of(tensor):
    """The same values with gaps after rows or elements, off alignment, and transposed."""
    width = tensor.shape[-1]
    for place in (slice(0, width), slice(1, width + 1), slice(0, 2 * width, 2)):
        memory = tensor.new_zeros((*tensor.shape[:-1], 2 * width + 16))
        yield memory[..., place].copy_(tensor)
    for axis in range(tensor.dim() - 1):
        yield tensor.transpose(axis, -1).contiguous().transpose(axis, -1)


@pytest.mark.parametrize(("code", "scaling"), [(torch.int8, "channel"), (FP8, "block")], ids=str)
@pytest.mark.parametrize("tokens", [3, 70])
def test_strided_operands(backend, code, scaling, tokens):
    given = operands((tokens, 2, 3, 128, 272), code, backend, scaling)
    for name, tensor in given.items():
        for strided in layouts_of(tensor):
            assert_grouped_product(ops.grouped_matmul(**given | {name: strided}), **given)


def test_leading_dimensions(device):
    given = operands((12, 2, 3, 16, 32), torch.int8, device)
    batched = {name: given[name].view(3, 4, -1) for name in ("a", "a_scales", "expert_ids")}
    expected = ops.grouped_matmul(**given).view(3, 4, 2, 16)
    assert_same_bits(ops.grouped_matmul(**given | batched), expected)
    batched["expert_ids"] = batched["expert_ids"][..., 1]
    assert_same_bits(ops.grouped_matmul(**given | batched), expected[:, :, 1])


def test_weights_past_2_gib(roomy_cuda):
    given = operands((40, 2, 130, 4096, 4096), torch.int8, roomy_cuda)
    given["expert_ids"][:, 0] = 129
    run_and_check(given)


@pytest.mark.parametrize("scaling", ["channel", "expert", "block"])
def test_compiles_without_graph_breaks(device, scaling):
    torch.compiler.reset()
    compiled = torch.compile(ops.grouped_matmul, fullgraph=True, backend="aot_eager")
    for tokens in (1, 7, 130):
        given = operands((tokens, 2, 3, 136, 256), FP8, device, scaling)
        assert_grouped_product(compiled(**given), **given)


def test_meta_tensors():
    given = operands((5, 2, 3, 16, 32), FP8, "cpu")
    out = ops.grouped_matmul(**{name: tensor.to("meta") for name, tensor in given.items()})
    assert (out.shape, out.dtype, out.device.type) == ((5, 2, 16), torch.bfloat16, "meta")


@pytest.mark.parametrize("tokens", [1, 130, 5000])
def test_graph_replay_follows_new_routes(gpu_backend, tokens):
    """Capture would fail at any synchronisation with the host."""
    captured, fresh = (operands((tokens, 2, 8, 136, 256), torch.int8, gpu_backend) for _ in "ab")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ops.grouped_matmul(**captured)
    graph.replay()
    for name, tensor in fresh.items():
        captured[name].copy_(tensor)
    graph.replay()
    assert_grouped_product(out, **fresh)


@each_code
def test_the_kernel_is_named(backend, code):
    name = ops.grouped_matmul_kernel(**operands((5, 2, 3, 16, 32), code, backend))
    assert re.search("int8" if code == torch.int8 else "fp8|float8", name)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a", lambda a: a[:, 1:], r"`a` has shape \[5, 255\], but needs a last size of 256"),
        ("a", lambda a: a.float(), "`a` has dtype float32, but needs int8"),
        ("a_scales", lambda scales: None, "`a_scales` is needed"),
        ("a_scales", lambda scales: scales.repeat(2, 1), r"`a_scales` has shape \[10, 1\]"),
        ("a_scales", lambda scales: scales.repeat(1, 2), "needs float8_e4m3fn when scales vary"),
        ("weight", lambda weight: weight[0], "`weight` has shape .* 3 dimensions"),
        ("weight", lambda weight: weight[:0], "1 to 4096 experts"),
        ("weight", lambda weight: weight.float(), "`weight` has dtype float32"),
        ("weight_scales", lambda scales: scales[..., 0], "`weight_scales` has shape .* 3 dim"),
        ("weight_scales", lambda scales: scales[1:], r"`weight_scales` has shape \[2, 16, 1\]"),
        ("weight_scales", lambda scales: scales[:, 1:], r"`weight_scales` has shape \[3, 15, 1\]"),
        ("weight_scales", lambda scales: scales.half(), "`weight_scales` has dtype float16"),
        ("expert_ids", lambda ids: ids[1:], r"`expert_ids` has shape \[4, 2\]"),
        ("expert_ids", lambda ids: ids.flatten(), r"`expert_ids` has shape \[10\]"),
        ("expert_ids", lambda ids: ids.float(), "`expert_ids` has dtype float32"),
        ("bias", lambda bias: bias[0], r"`bias` has shape \[16\], but needs \[3, 16\]"),
        ("bias", lambda bias: bias.to("meta"), "tensors are on cpu and meta"),
    ],
)
def test_bad_arguments_are_named(name, damage, message):
    given = operands((5, 2, 3, 16, 256), torch.int8, "cpu")
    with pytest.raises(ValueError, match=message):
        ops.grouped_matmul(**given | {name: damage(given[name])})
