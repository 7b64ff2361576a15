"""`narrowbit.attention` against the PyTorch function that it stands in for."""

import itertools
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

import narrowbit
from attention_reference import assert_attends, gaussian, operands
from narrowbit import ops
from narrowbit._attention import forcing
from narrowbit._library import native
from op_reference import assert_same_bits
from tiny_models import relative_error

SLOWER = "8 bits would be slower"


def assert_like_pytorch(*arguments, **options):
    out, expected = narrowbit.attention(*arguments, **options), sdpa(*arguments, **options)
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype)
    assert relative_error(out, expected) < 0.05


def test_arguments_have_pytorchs_order_and_meaning(device, forced, choices):
    given = operands(40, 70, device, batch=2, heads=(4, 2), value_size=32)
    mask = (torch.rand(2, 1, 40, 70) < 0.5).to(device)
    assert_attends(
        narrowbit.attention(*given, mask, 0.0, False, 0.1, True), *given, mask, scale=0.1
    )
    out = narrowbit.attention(*given, is_causal=True, enable_gqa=True)
    assert_attends(out, *given, causal="top-left")
    assert choices() == ["int8"] * 2


def test_any_ranks_broadcast_or_fail_as_in_pytorch(forced, choices):
    leading = [(), (1,), (4,), (2, 1), (1, 4), (2, 4), (2, 2), (3, 1, 4), (3, 2, 2)]
    served = 0
    for of_query, of_key, of_value, grouped in itertools.product(*[leading] * 3, (False, True)):
        given = (
            torch.randn(*of_query, 5, 8),
            torch.randn(*of_key, 7, 8),
            torch.randn(*of_value, 7, 6),
        )
        try:
            sdpa(*given, enable_gqa=grouped)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error), match=re.escape(str(error))):
                narrowbit.attention(*given, enable_gqa=grouped)
            choices()
            continue
        assert_like_pytorch(*given, enable_gqa=grouped)
        is_ours = choices() == ["int8"]
        assert is_ours or (grouped and of_key[-1] != of_value[-1])
        served += is_ours
    assert served > 500


@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (4, 2, 3)], ids=str)
def test_masks_broadcast_at_any_rank(device, forced, choices, leading):
    given = [gaussian(*leading, 20, 32, device=device) for _ in range(3)]
    shapes = {(*leading, 20, 20)[start:] for start in range(len(leading) + 1)}
    shapes |= set(itertools.product(*((1, size) for size in (*leading, 20)), [20]))
    for shape in sorted(shapes):
        mask = gaussian(*shape, device=device)
        expected = sdpa(*(tensor.cpu().double() for tensor in (*given, mask)))
        out = narrowbit.attention(*given, mask)
        assert out.shape == expected.shape
        assert relative_error(out.cpu(), expected) < 0.05
    assert set(choices()) == {"int8"}


X = torch.linspace(-1, 1, 2 * 4 * 8 * 16).view(2, 4, 8, 16).sin()
WIDE = X.repeat(1, 1, 1, 17)
MASK = torch.ones(8, 8, dtype=torch.bool).triu()
# What PyTorch must be given, whether it then computes or raises.
LEFT_TO_PYTORCH = {
    "dropout": ((X, X, X), {"dropout_p": 0.5}),
    "float64": ((X.double(),) * 3, {}),
    "integers": ((X.long(),) * 3, {}),
    "mixed dtypes": ((X, X.half(), X), {}),
    "wide heads": ((WIDE, WIDE, X), {}),
    "wide values": ((X, X, WIDE), {}),
    "no keys": ((X, X[:, :, :0], X[:, :, :0]), {}),
    "one dimension": ((X[0, 0, 0],) * 3, {}),
    "no tensor": ((X, X, None), {}),
    "a list": (([1.0], X, X), {}),
    "unequal head sizes": ((X, X[..., :8], X), {}),
    "fewer values than keys": ((X[0], X[0], X[0, :, :7]), {}),
    "heads that are not grouped": ((X, X[:, :2], X[:, :2]), {}),
    "heads that do not divide": ((X[0], X[0, :3], X[0, :3]), {"enable_gqa": True}),
    "a mask with is_causal": ((X, X, X, MASK), {"is_causal": True}),
    "a mask of integers": ((X, X, X, MASK.long()), {}),
    "a mask of another float": ((X, X, X, MASK.half()), {}),
    "a mask of another size": ((X, X, X, MASK[:, :7]), {}),
    "a mask of a higher rank": ((X[0], X[0], X[0], MASK[None, None]), {}),
    "a causal bias": ((X[:, :, :3], X, X, causal_lower_right(3, 8)), {}),
    "a flag that is a number": ((X, X, X, None, 0.0, 1), {}),
    "an infinite scale": ((X, X, X), {"scale": math.inf}),
}


@pytest.mark.parametrize("case", LEFT_TO_PYTORCH)
def test_what_the_kernel_lacks_gets_pytorchs_result_or_error(forced, choices, case):
    arguments, options = LEFT_TO_PYTORCH[case]
    try:
        expected = sdpa(*arguments, **options)
    except (RuntimeError, TypeError, ValueError) as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            narrowbit.attention(*arguments, **options)
    else:
        torch.manual_seed(0)
        assert_same_bits(narrowbit.attention(*arguments, **options), expected)
    [choice] = choices()
    assert choice not in ("int8", SLOWER)


@pytest.mark.parametrize("trained", range(4))
def test_gradients_are_pytorchs(forced, choices, trained):
    given = [X, X, X, MASK.float()]
    given[trained] = given[trained].clone().requires_grad_()
    outs = (attend(*given).sum() for attend in (narrowbit.attention, sdpa))
    assert_same_bits(*(torch.autograd.grad(out, given[trained]) for out in outs))
    with torch.no_grad():
        narrowbit.attention(*given)
    assert choices() == ["a gradient is needed", "int8"]


@pytest.mark.filterwarnings("ignore")
def test_other_kinds_of_tensor(forced, choices):
    assert narrowbit.attention(*[X.to("meta")] * 3).is_meta
    assert_same_bits(torch.vmap(narrowbit.attention)(X, X, X), torch.vmap(sdpa)(X, X, X))
    parts = [X[0].transpose(0, 1), X[1].transpose(0, 1)[:5]]
    nested = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    outs = (attend(nested, nested, nested).values() for attend in (narrowbit.attention, sdpa))
    assert_same_bits(*outs)
    assert "int8" not in choices()


def test_autocast(device, forced, choices):
    query, key, value = operands(40, 70, device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        assert_like_pytorch(query, key.half(), value.bfloat16(), torch.randn(40, 70).to(device))
    assert choices() == ["int8"]


def test_autocast_casts_the_mask_as_pytorch_does(forced, choices):
    given = operands(40, 70, "cpu", dtype=torch.float32)
    mask = torch.zeros(40, 70)
    mask[3] = torch.finfo(torch.float32).min  # -inf in bf16
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(narrowbit.attention(*given, mask)[:, :, 3], sdpa(*given, mask)[:, :, 3])
    assert choices() == ["int8"]


def test_short_sequences_and_decoding_are_pytorchs(device, choices):
    for queries, keys in ((8, 8), (1, 5000)):
        given = operands(queries, keys, device)
        assert_same_bits(narrowbit.attention(*given), sdpa(*given))
    assert choices() == [SLOWER] * 2


def test_long_sequences_take_8_bits_on_the_tuned_paths(backend, choices):
    if backend == "cpu":
        x, is_tuned = torch.randn(1, 2, 512, 64), native.cpu_info()["active_isa"] != "portable"
    else:
        x = torch.randn(1, 24, 8192, 128, dtype=torch.bfloat16, device=backend)
        is_tuned = native.cuda_info()["devices"][0]["path"] == "sm90"
    out = narrowbit.attention(x, x, x, scale=0.01)
    assert choices() == ["int8" if is_tuned else SLOWER]
    assert_same_bits(out, (ops.attention if is_tuned else sdpa)(x, x, x, scale=0.01))
    torch.compiler.reset()
    compiled = torch.compile(narrowbit.attention, fullgraph=True, dynamic=True, backend="eager")
    assert_same_bits(compiled(x, x, x, scale=0.01), out)


def test_the_log_names_the_kernel(device, forced, choices, caplog):
    given = operands(9, 12, device)
    narrowbit.attention(*given)
    kernel = ops.attention_kernel(*given)
    assert caplog.messages == [f"attention [1, 2, 9, 64] x [1, 2, 12, 64]: {kernel}"]


def test_forcing_reaches_a_compiled_graph(monkeypatch):
    monkeypatch.delenv("NARROWBIT_ATTENTION_PATH", raising=False)
    compiled = torch.compile(narrowbit.attention, fullgraph=True, backend="eager")
    given = operands(9, 12, "cpu")
    usual = compiled(*given)
    for _ in range(2):
        with forcing.forced() as outcome:
            assert torch.equal(compiled(*given), ops.attention(*given))
        assert outcome.has_run
    assert torch.equal(compiled(*given), usual)
    assert not torch.equal(usual, ops.attention(*given))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_forcing_stays_in_its_thread(monkeypatch, is_compiled):
    monkeypatch.delenv("NARROWBIT_ATTENTION_PATH", raising=False)
    torch.compiler.reset()
    attend = narrowbit.attention
    if is_compiled:
        attend = torch.compile(attend, fullgraph=True, backend="eager")
    given = operands(9, 12, "cpu")

    def attend_forced():
        with forcing.forced() as own:
            assert_same_bits(attend(*given), ops.attention(*given))
        assert own.has_run

    attend_forced()  # so that there is a graph which the other thread could take
    with forcing.forced() as outcome, ThreadPoolExecutor(1) as other:
        assert_same_bits(other.submit(attend, *given).result(), sdpa(*given))
        other.submit(attend_forced).result()
        assert vars(outcome) == vars(forcing.Outcome())
        assert_same_bits(attend(*given), ops.attention(*given))
    assert outcome.has_run


def test_a_misspelt_path_is_refused(monkeypatch):
    monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", "fp8")
    with pytest.raises(ValueError, match="NARROWBIT_ATTENTION_PATH is 'fp8'"):
        narrowbit.attention(X, X, X)


@pytest.mark.parametrize("path", ["", "int8"])
def test_one_compiled_graph_serves_every_length(device, monkeypatch, path):
    def layer(query, key, value, mask):
        out = narrowbit.attention(query, key, value, mask, enable_gqa=True)
        return narrowbit.attention(out[0], query[0], query[0], is_causal=True, scale=0.1)

    monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", path)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in (("default", 7), ("fail_on_recompile", 13)):
        given = operands(tokens, tokens + 2, device, batch=3, heads=(4, 2))
        mask = gaussian(tokens, tokens + 2, device=device)
        # PyTorch's own CUDA kernels guard on the alignment of a mask.
        with torch.compiler.set_stance(stance if path or device == "cpu" else "default"):
            out = compiled(*given, mask)
        tolerance = 0 if path else 0.02
        torch.testing.assert_close(out, layer(*given, mask), rtol=tolerance, atol=tolerance)
