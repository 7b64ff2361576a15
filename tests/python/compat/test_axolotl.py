import types

import pytest
import torch

import four_bit_reference as reference
from narrowbit.compat.axolotl import dequantize
from narrowbit.compat.bitsandbytes import QuantState
from op_reference import FLOATS, assert_same_bits, is_poisoned, poisoned

SHAPE = (24, 96)


def stored(device, dtype=torch.float16, kind="nf4-nested"):
    """Codes on `device`, their state on the CPU, and the values that they stand for."""
    tensor = reference.random_weight(kind, SHAPE, 32, "cpu", nested_block_size=32)
    state = QuantState(tensor.scales, SHAPE, None, 32, tensor.format, dtype, tensor.nested_offset)
    if tensor.nested_scales is not None:
        state.state2 = QuantState(tensor.nested_scales, code=tensor.nested_table, blocksize=32)
    return tensor.codes.to(device), state, reference.dequantize(tensor).to(dtype)


def test_no_state_returns_the_weight_itself(device):
    w, out = torch.ones(3, 3, dtype=torch.float64, device=device), poisoned((2,), torch.half, "cpu")
    assert dequantize(w) is w
    assert dequantize(w, None, out) is w
    assert is_poisoned(out)


@pytest.mark.parametrize("kind", ["nf4", "nf4-nested", "fp4", "fp4-nested"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_result_follows_the_state_on_the_weights_device(device, kind, dtype):
    w, state, expected = stored(device, dtype, kind)
    actual = dequantize(w, state)
    assert actual.device == w.device
    assert_same_bits(actual, expected)
    assert_same_bits(dequantize(w.t(), state), expected.t())
    assert state.absmax.is_cpu


def test_the_result_is_the_given_output(device):
    w, state, expected = stored(device)
    out = poisoned(SHAPE, torch.float16, device)
    assert dequantize(w, state, out) is out
    assert_same_bits(out, expected)
    assert dequantize(w.t(), state, out.zero_()).is_set_to(out.t())
    assert_same_bits(out, expected)


def test_bad_outputs_are_refused_before_anything_is_written(device):
    w, state, _ = stored(device)
    memory = poisoned((96, 24), torch.float16, device)
    for out, message in [
        (memory, r"`out` has shape \[96, 24\], but needs \[24, 96\]"),
        (memory.t(), "`out` has strides .* contiguous"),
        (memory.view(SHAPE).view(torch.bfloat16), "`out` has dtype torch.bfloat16"),
        (memory.view(SHAPE).to("meta"), "`out` has device meta"),
    ]:
        for weight in (w, w.t()):
            with pytest.raises(ValueError, match=f"^dequantize: {message}"):
                dequantize(weight, state, out)
    assert is_poisoned(memory)


def test_lists_imply_nf4(device):
    w, state, expected = stored(device)
    state2 = [state.state2.absmax, state.state2.code, 32, None, None, None, None]
    for offset in (state.offset, state.offset.item(), state.offset.reshape(1).double()):
        items = [state.absmax, SHAPE, torch.float16, 32, [offset, state2], None, None]
        assert_same_bits(dequantize(w, items), expected)


@pytest.mark.parametrize("kind", ["nf4", "fp4", "fp4-nested"])
def test_a_state_turned_into_a_list_keeps_its_type(kind):
    w, state, expected = stored("cpu", kind=kind)
    assert_same_bits(dequantize(w, list(state)), expected)


def test_any_object_with_the_attributes_is_a_state():
    w, state, expected = stored("cpu")
    assert_same_bits(dequantize(w, types.SimpleNamespace(**vars(state))), expected)


def test_a_state_of_bitsandbytes():
    peer = pytest.importorskip("bitsandbytes.functional", reason="compares with bitsandbytes")
    w, state = peer.quantize_nf4(torch.randn(24, 128), compress_statistics=True)
    torch.testing.assert_close(dequantize(w.t(), state), peer.dequantize_4bit(w.t(), state))


def test_what_does_not_fit_is_named(device):
    w, state, _ = stored(device)
    for weight, bad_state, message in [
        (torch.ones(SHAPE, device=device), state, "`W` holds 9216 bytes, but needs 1152"),
        (torch.ones(1, 32, device=device), state, "`W` holds 128 bytes, but needs 1152"),
        (w, list(state)[:3], "`quant_state` is a list, but needs the form"),
        (w, [*state[:4], [0.5]], "`quant_state` is a list, but needs the form"),
        (w, [state.absmax, SHAPE, torch.int8, *state[3:]], "`quant_state.dtype` is torch.int8"),
        (w, state.as_dict(), "`quant_state` has type <class 'dict'>"),
    ]:
        with pytest.raises(ValueError, match=f"^dequantize: {message}"):
            dequantize(weight, bad_state)
