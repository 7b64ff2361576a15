"""What sets 4-bit layers apart. test_quantized_linear.py has what all schemes share."""

import pytest
import torch
from torch import nn

import four_bit_reference as reference
from narrowbit import QuantizedLinear
from narrowbit._nn import Scheme
from narrowbit._nn.schemes import four_bit_scheme


def layer_of(scheme, in_features=256, out_features=24, **options):
    return QuantizedLinear.from_float(nn.Linear(in_features, out_features, **options), scheme)


def states_equal(first, second):
    return all(first[k].dtype == second[k].dtype and first[k].equal(second[k]) for k in first)


@pytest.mark.parametrize("format", reference.FORMATS)
def test_codes_are_the_references(format, device):
    source = nn.Linear(256, 24, dtype=torch.bfloat16, device=device)
    layer = QuantizedLinear.from_float(source, format)
    expected = reference.quantize(source.weight.detach(), format, 128 if format == "int4" else 64)
    assert torch.equal(layer.weight.cpu(), expected.codes)
    if format != "int4":
        expected = reference.nest(expected, layer.weight_nested_offset)
    assert torch.equal(layer.weight_scale.cpu(), expected.scales)


@pytest.mark.parametrize(
    ("scheme", "tensors"),
    [
        (
            "nf4",
            {
                "weight": (torch.uint8, (200 * 576 // 2, 1)),
                "weight_scale": (torch.uint8, (1800,)),
                "weight_table": (torch.float32, (16,)),
                "weight_nested_scale": (torch.float32, (8,)),
                "weight_nested_table": (torch.float32, (256,)),
                "weight_nested_offset": (torch.float32, (1,)),
            },
        ),
        (
            "int4",
            {
                "weight_packed": (torch.int32, (200, 72)),
                "weight_scale": (torch.bfloat16, (200, 9)),
                "weight_shape": (torch.int64, (2,)),
            },
        ),
    ],
)
def test_state_dict(scheme, tensors):
    empty = QuantizedLinear(576, 200, False, scheme=scheme, device="meta", dtype=torch.bfloat16)
    for layer in (empty, layer_of(scheme, 576, 200, bias=False, dtype=torch.bfloat16)):
        assert {name: (t.dtype, t.shape) for name, t in layer.state_dict().items()} == tensors


@pytest.mark.parametrize("scheme", ["nf4", four_bit_scheme("fp4", 128)])
def test_blocks_may_cross_rows(scheme, device):
    layer = layer_of(scheme, 43, 3, device=device)
    input = torch.randn(5, 43, device=device)
    expected = input.double() @ layer.dequantize().double().T + layer.bias
    torch.testing.assert_close(layer(input), expected.float(), atol=1e-4, rtol=1e-4)


def test_the_state_of_another_table_is_refused():
    layer = layer_of("nf4")
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    with pytest.raises(RuntimeError, match="`weight_table` has 0 at index 0, but needs -1"):
        layer.load_state_dict(layer_of("fp4").state_dict())
    assert states_equal(before, layer.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_int4_scales_load_without_being_rounded(assign):
    layer, state = (
        layer_of("int4", bias=False).bfloat16(),
        layer_of("int4", bias=False).state_dict(),
    )
    narrow = layer_of("int4", bias=False, dtype=torch.bfloat16)
    for given in (narrow.state_dict(), state):
        layer.load_state_dict(given, assign=assign)
        assert states_equal(given, layer.state_dict())


def test_what_int4_cannot_do_is_named():
    with pytest.raises(ValueError, match="`in_features` is 48, but scheme int4 needs a multiple"):
        layer_of("int4", 48)
    with pytest.raises(ValueError, match=r"runs scheme int4 \(zero points\), but cannot quantize"):
        layer_of(four_bit_scheme("int4", 128, symmetric=False))


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ((torch.int8, "group", "token", None, 64), "activations"),
        ((torch.int8, "group", "float", "nf4", 64), "dtype"),
        ((torch.uint8, "group", "token", "nf4", 64), "activations"),
        ((torch.uint8, "group", "float", "nf4", 48), "group_size"),
        ((torch.int32, "group", "float", "int4", 64, True), "nested"),
        ((torch.uint8, "group", "float", "fp4", 64, True, False), "symmetric"),
    ],
)
def test_a_scheme_that_nothing_runs_is_refused(fields, name):
    with pytest.raises(ValueError, match=f"Scheme: `{name}`"):
        Scheme("odd", *fields)
