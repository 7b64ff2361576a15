import copy
import inspect
import itertools
import json

import pytest
import safetensors.torch
import torch

import four_bit_reference as reference
from four_bit_reference import assert_close_product
from narrowbit.compat import bitsandbytes as ours
from narrowbit.compat.bitsandbytes import QuantState
from op_reference import FLOATS, assert_same_bits, is_poisoned, poisoned

each_type = pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
each_nesting = pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])


@pytest.fixture
def peer():
    return pytest.importorskip("bitsandbytes", reason="compares with bitsandbytes")


def expected_tensor(w, state):
    tensor = reference.quantize(w, state.quant_type, state.blocksize)
    return reference.nest(tensor, state.offset) if state.nested else tensor


def expected_values(w, state):
    return reference.dequantize(expected_tensor(w, state)).to(w.device)


@each_type
@each_nesting
def test_the_state_describes_the_tensor(device, quant_type, nested):
    for dtype, shape in zip(FLOATS, [(3, 43), (130, 128), (2, 5, 7)], strict=True):
        w = torch.randn(shape, dtype=dtype, device=device)
        packed, state = ours.quantize_4bit(w, compress_statistics=nested, quant_type=quant_type)
        expected = expected_tensor(w, state)
        assert_same_bits((packed, state.absmax), (expected.codes, expected.scales))
        assert_same_bits(state.code, reference.TABLES[quant_type] + 0.0)
        assert state[1:4] == [w.shape, dtype, 64]
        assert (state.quant_type, state[5], state.nested) == (quant_type, quant_type, nested)
        if nested:
            offset, state2 = state[4]
            assert (offset.shape, state2.blocksize, state2.dtype) == ((), 256, torch.float32)
            assert_same_bits(state2.absmax, expected.nested_scales)
            assert_same_bits(state2.code, reference.NESTED_TABLE)
        else:
            assert (state[4], state.offset, state.state2) == (None, None, None)
        assert_same_bits(ours.dequantize_4bit(packed, state), expected_values(w, state).to(dtype))


@each_type
def test_named_forms_and_decoding_without_a_state(device, quant_type):
    quantize = getattr(ours, f"quantize_{quant_type}")
    dequantize = getattr(ours, f"dequantize_{quant_type}")
    w = torch.randn(6, 100, device=device)
    packed, state = quantize(w, blocksize=128)
    assert (state.quant_type, state.blocksize) == (quant_type, 128)
    out = poisoned(w.shape, torch.float16, device)
    assert dequantize(packed, absmax=state.absmax, out=out, blocksize=128) is out
    assert_same_bits(out, expected_values(w, state).half())


def test_the_type_picks_the_table_whatever_the_state_stores():
    w = torch.randn(4, 64)
    packed, state = ours.quantize_4bit(w)
    assert state.quant_type == "fp4"
    for state.code in (torch.zeros(16), None):
        assert_same_bits(ours.dequantize_nf4(packed, state), expected_values(w, state))


@each_nesting
def test_given_tensors_receive_the_results(device, nested):
    w = torch.randn(8, 64, device=device)
    packed, state = ours.quantize_nf4(w, compress_statistics=nested)
    out, absmax = (poisoned(t.shape, t.dtype, device) for t in (packed, state.absmax))
    for bad, message in [
        ({"absmax": absmax[1:], "out": out}, r"`absmax` has shape \[7\], but needs \[8\]"),
        ({"absmax": absmax.half(), "out": out}, "`absmax` has dtype torch.float16"),
        ({"absmax": absmax, "out": out[1:]}, r"`out` has shape \[255, 1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.quantize_nf4(w, compress_statistics=nested, **bad)
    assert is_poisoned(out)
    assert is_poisoned(absmax)
    filled, filled_state = ours.quantize_nf4(w, absmax, out, compress_statistics=nested)
    assert filled is out
    assert filled_state.absmax is absmax
    assert_same_bits((out, absmax), (packed, state.absmax))


@pytest.mark.parametrize("storage", [*FLOATS, torch.int8], ids=str)
def test_other_storage_is_the_same_bytes(device, storage):
    w, x = torch.randn(16, 64, device=device), torch.randn(3, 64, device=device)
    packed, state = ours.quantize_nf4(w)
    stored, _ = ours.quantize_nf4(w, quant_storage=storage)
    assert (stored.dtype, stored.shape) == (storage, (512 // storage.itemsize, 1))
    assert_same_bits(stored.view(torch.uint8).view(-1, 1), packed)
    stored = torch.nn.Parameter(stored, requires_grad=storage.is_floating_point)
    assert_same_bits(ours.dequantize_4bit(stored.t(), state).t(), expected_values(w, state))
    assert_same_bits(ours.matmul_4bit(x, stored, state), ours.matmul_4bit(x, packed, state))


def test_only_a_row_of_several_bytes_counts_as_transposed():
    for shape, transposed in (((2, 3), (3, 2)), ((2, 1), (2, 1))):
        packed, state = ours.quantize_nf4(torch.randn(shape))
        assert ours.dequantize_4bit(packed, state).shape == shape
        assert ours.dequantize_4bit(packed.flatten(), state).shape == shape
        assert ours.dequantize_4bit(packed.t(), state).shape == transposed


@each_type
@each_nesting
def test_matmul_and_its_gradients(device, quant_type, nested):
    w = torch.randn(24, 128, device=device)
    packed, state = ours.quantize_4bit(w, compress_statistics=nested, quant_type=quant_type)
    values = expected_values(w, state)
    x = torch.randn(2, 3, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    bias, grad = x.new_ones(24).requires_grad_(), x.new_empty(2, 3, 24).normal_()
    for weight, out in itertools.product((packed, packed.t()), (None, torch.empty_like(grad))):
        actual = ours.matmul_4bit(x, weight, state, out, bias)
        assert out is None or actual is out
        assert_close_product(actual, x, values, bias)
        x_grad, bias_grad = torch.autograd.grad(actual, (x, bias), grad)
        assert_close_product(x_grad, grad, values.T)
        torch.testing.assert_close(bias_grad, grad.sum((0, 1)))
        if out is not None:
            out.detach_()


def round_trip(w, x):
    packed, state = ours.quantize_nf4(w, compress_statistics=True, quant_storage=torch.bfloat16)
    return ours.dequantize_4bit(packed.t(), state), ours.matmul_4bit(x, packed.t(), state)


def test_compiles_without_graph_breaks(device):
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    for rows, outputs in ((1, 24), (7, 40), (130, 8)):
        arguments = torch.randn(outputs, 128, device=device), torch.randn(rows, 128, device=device)
        assert_same_bits(compiled(*arguments), round_trip(*arguments))


def test_graph_replay_reads_new_inputs(cuda):
    w, x = torch.randn(2, 8, 128, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = round_trip(w, x)
    w.normal_()
    graph.replay()
    assert_same_bits(outputs, round_trip(w, x))


@each_nesting
def test_both_dict_forms_read_back(device, nested):
    w = torch.randn(5, 200, dtype=torch.bfloat16, device=device)
    packed, state = ours.quantize_nf4(w, compress_statistics=nested)
    stored = safetensors.torch.load(safetensors.torch.save(state.as_dict(packed=True)))
    fields = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [5, 200]}
    if nested:
        offset = state.offset.item()
        fields |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
    assert json.loads(bytes(stored["quant_state.bitsandbytes__nf4"].tolist())) == fields
    prefixed = {f"model.up_proj.weight.{key}": value for key, value in stored.items()}
    for entries in (stored, prefixed, state.as_dict()):
        keys = list(entries)
        loaded = QuantState.from_dict(entries, device)
        assert list(entries) == keys
        assert loaded == state
        assert loaded != ours.quantize_nf4(w * 2, compress_statistics=nested)[1]
        assert_same_bits(ours.dequantize_4bit(packed, loaded), ours.dequantize_4bit(packed, state))


def test_to_moves_every_tensor_in_place_and_casts_none():
    _, state = ours.quantize_nf4(torch.randn(4, 64), compress_statistics=True)
    with pytest.raises(TypeError):
        state.to(torch.float16)
    state.to("meta")
    tensors = (state.absmax, state.code, state.offset, state.state2.absmax, state.state2.code)
    assert all(tensor.is_meta for tensor in tensors)


def as_bytes(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"absmax": ...}, "lacks absmax"),
        ({"nested_absmax": ...}, "lacks nested_absmax"),
        ({"weight": torch.ones(1)}, "has unknown weight"),
        ({"other.absmax": torch.ones(1)}, "has absmax twice"),
        ({"quant_state.bitsandbytes__nf4": as_bytes("{")}, "bytes of a JSON object"),
        ({"quant_state.bitsandbytes__nf4": as_bytes("[1]")}, "bytes of a JSON object"),
        ({"quant_type": "int4"}, "`quant_type` is 'int4'"),
        ({"dtype": "load"}, "`dtype` is 'load'"),
        ({"shape": "wide"}, "`shape` is 'wide'"),
        ({"nested_offset": None}, "`nested_offset` is None"),
    ],
)
def test_a_damaged_dict_is_refused(changes, message):
    _, state = ours.quantize_nf4(torch.randn(4, 64), compress_statistics=True)
    entries = {key: value for key, value in (state.as_dict() | changes).items() if value is not ...}
    with pytest.raises(ValueError, match=message):
        QuantState.from_dict(entries, "cpu")


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("absmax", torch.ones(8), None),
        ("absmax", torch.ones(7, dtype=torch.uint8), None),
        ("absmax", None, None),
        ("shape", None, None),
        ("shape", (-8, -64), None),
        ("shape", (9, 64), "[AB]"),
        ("shape", (2**40, 64), "[AB]"),
        ("blocksize", 48, None),
        ("blocksize", None, None),
        ("blocksize", 32, "quant_state.absmax"),
        ("quant_type", "int4", None),
        ("quant_type", None, None),
        ("code", torch.ones(32, 32, dtype=torch.int64), None),
        ("offset", None, None),
        ("offset", torch.tensor(1), None),
        ("offset", torch.ones(32), None),
        ("state2", None, "quant_state.absmax"),
        ("state2.absmax", torch.ones(2), None),
        ("state2.absmax", torch.ones(1).half(), None),
        ("state2.code", torch.ones(255), None),
        ("state2.code", torch.ones(256, dtype=torch.int64), None),
        ("state2.code", None, None),
        ("state2.blocksize", 0, None),
        ("state2.blocksize", None, None),
        ("packing_format_for_cpu", True, None),
    ],
)
def test_a_state_that_does_not_fit_is_refused_by_field(device, field, value, named):
    w = torch.randn(8, 64, device=device)
    packed, state = ours.quantize_nf4(w, compress_statistics=True)
    owner, _, attribute = field.rpartition(".")
    setattr(state.state2 if owner else state, attribute, value)
    message = f"`{named or f'quant_state.{field}'}`"
    with pytest.raises(ValueError, match=f"^dequantize_4bit: {message}"):
        ours.dequantize_4bit(packed, state)
    with pytest.raises(ValueError, match=f"^matmul_4bit: {message}"):
        ours.matmul_4bit(w, packed, state)


W = torch.ones(6, 64)
CASES = {
    "`A.dtype` is torch.float64": lambda *_: ours.quantize_4bit(W.double()),
    "`blocksize` is 16": lambda *_: ours.quantize_4bit(W, blocksize=16),
    "`quant_type` is 'int4'": lambda *_: ours.quantize_4bit(W, quant_type="int4"),
    "divides the 3 packed bytes": lambda *_: ours.quantize_4bit(W[0, :6], quant_storage=torch.half),
    "both `absmax` and `out`": lambda p, s: ours.dequantize_4bit(p, absmax=s.absmax),
    r"`absmax` has shape \[5\]": lambda p, s: ours.dequantize_4bit(p, None, s.absmax[1:], W + 0),
    "`out` has dtype torch.float16": lambda p, s: ours.dequantize_4bit(p, s, out=W.half()),
    "`A` holds 191 bytes": lambda p, s: ours.dequantize_4bit(p[1:], s),
    "at most 2 sizes when `A` is transposed": lambda p, _: ours.dequantize_4bit(
        p.t(), ours.quantize_4bit(W[None])[1]
    ),
    "`quant_state` has type <class 'NoneType'>": lambda p, _: ours.matmul_4bit(W, p, None),
    r"`A` has shape \[64, 6\]": lambda p, s: ours.matmul_4bit(W.T, p, s),
    r"`out` has shape \[6, 64\], but needs \[6, 6\]": lambda p, s: ours.matmul_4bit(W, p, s, W + 0),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_arguments_are_named(message):
    with pytest.raises(ValueError, match=message):
        CASES[message](*ours.quantize_4bit(W))


@pytest.mark.parametrize("name", ours.__all__)
def test_signatures_equal_the_peers(peer, name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = getattr(peer if name == "matmul_4bit" else peer.functional, name)
    assert parameters(getattr(ours, name)) == parameters(theirs)


@each_type
@each_nesting
@pytest.mark.parametrize("blocksize", [64, 256])
def test_each_side_reads_what_the_other_writes(peer, quant_type, nested, blocksize):
    w, x = torch.randn(96, 512), torch.randn(3, 512)
    options = {"blocksize": blocksize, "compress_statistics": nested, "quant_type": quant_type}
    written = [side.quantize_4bit(w, **options) for side in (ours, peer.functional)]
    # As values, since the peer's CPU back end picks differently between FP4's two zeros.
    first, second = (ours.dequantize_4bit(packed, written[0][1]) for packed, _ in written)
    assert (first != second).float().mean() < 1e-3
    for packed, state in written:
        values = ours.dequantize_4bit(packed, state)
        for side in (ours, peer.functional):
            loaded = side.QuantState.from_dict(state.as_dict(packed=True), "cpu")
            torch.testing.assert_close(side.dequantize_4bit(packed, loaded), values)
        torch.testing.assert_close(
            ours.matmul_4bit(x, packed.t(), state),
            peer.matmul_4bit(x, packed.t(), state),
            rtol=1e-4,
            atol=1e-4,
        )


@each_nesting
def test_the_packed_dict_has_the_peers_bytes(peer, nested):
    w = torch.randn(8, 128, dtype=torch.bfloat16)
    theirs = peer.functional.quantize_nf4(w, compress_statistics=nested)[1].as_dict(packed=True)
    rewritten = QuantState.from_dict(theirs, "cpu").as_dict(packed=True)
    assert list(rewritten) == list(theirs)
    assert_same_bits(tuple(rewritten.values()), tuple(theirs.values()))


def test_the_weight_of_the_peers_layer(peer):
    layer = peer.nn.Linear4bit(128, 64, quant_type="nf4", compute_dtype=torch.float32).to("cpu")
    weight, x = layer.weight, torch.randn(3, 128)
    actual = ours.matmul_4bit(x, weight, weight.quant_state, bias=layer.bias)
    torch.testing.assert_close(actual, copy.deepcopy(layer)(x))
