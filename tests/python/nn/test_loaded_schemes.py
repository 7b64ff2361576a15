"""The schemes that only other producers' checkpoints have, at the level of one layer."""

import pytest
import torch

from narrowbit import QuantizedLinear
from narrowbit._nn.schemes import eight_bit_scheme, four_bit_scheme
from tiny_models import relative_error

INT8, FP8 = torch.int8, torch.float8_e4m3fn
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        eight_bit_scheme(INT8, "channel", "float", symmetric=False),
        eight_bit_scheme(INT8, "tensor", "token", symmetric=False),
        eight_bit_scheme(INT8, "channel", "static", symmetric=False),
        eight_bit_scheme(INT8, "channel", "static", symmetric_inputs=False),
        eight_bit_scheme(INT8, "channel", "tensor", symmetric=False, symmetric_inputs=False),
        eight_bit_scheme(FP8, "tensor", "tensor"),
        eight_bit_scheme(INT8, "group", "float", group_size=128),
        eight_bit_scheme(INT8, "group", "float", group_size=32, symmetric=False),
        four_bit_scheme("int4", 64, reordered=True),
    )
}


@pytest.fixture(params=SCHEMES)
def layer(request, device):
    layer = QuantizedLinear(256, 24, scheme=SCHEMES[request.param])
    state = layer.state_dict()
    for name, tensor in state.items():
        if name in ("weight", "weight_zero_point"):
            tensor.copy_(torch.randint(-128, 128, tensor.shape))
        elif name == "weight_packed":
            tensor.random_(-(2**31), 2**31)
        elif name in ("weight_scale", "bias"):
            tensor.uniform_(0.001, 0.002)
    given = {"input_scale": 0.04, "input_zero_point": -9, "input_order": torch.randperm(256)}
    for name, value in (given | layer._storage.derived(layer.weight)).items():
        if name in state:
            state[name][...] = value
    return layer.to(device)


def inputs(layer, *shape):
    return (torch.randn(*shape, 256) + 0.5).to(layer.weight.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_output_is_that_of_the_decoded_weight(layer, dtype):
    x = inputs(layer, 2, 7).to(dtype)
    output = layer(x)
    assert output.dtype == dtype
    limit = 0.01 if layer.scheme.activations == "float" else 0.04
    assert relative_error(output, x.float() @ layer.dequantize().T + layer.bias) < limit


def test_gradients_pass_straight_through(layer):
    x, grad = inputs(layer, 5).requires_grad_(), torch.randn(5, 24).to(layer.bias)
    output = layer(x)
    output.backward(grad)
    assert torch.equal(output, layer(x.detach()))
    torch.testing.assert_close(x.grad, grad @ layer.dequantize(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(layer.bias.grad, grad.sum(0))


def test_awkward_inputs(layer):
    assert layer(inputs(layer, 3, 0)).shape == (3, 0, 24)
    assert layer(inputs(layer)).shape == (24,)
    x = inputs(layer, 6)
    assert torch.equal(layer(x[::2]), layer(x[::2].clone()))
    assert torch.equal(layer(0 * x), layer.bias.expand(6, 24))
    x[2, 5] = torch.nan
    assert layer(x)[2].isnan().all()
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        layer(x.repeat(1, 2))


@torch.no_grad()
def test_compiles_to_one_graph(layer):
    torch._dynamo.reset()
    x = inputs(layer, 7)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.parametrize(
    "scheme",
    [
        eight_bit_scheme(INT8, "channel", "token", symmetric_inputs=False),
        eight_bit_scheme(INT8, "group", "float", group_size=32),
        four_bit_scheme("int4", 64, reordered=True),
    ],
    ids=lambda scheme: scheme.name,
)
def test_a_weight_can_be_quantized_again_as_merging_an_adapter_does(scheme):
    source, x = torch.nn.Linear(256, 24), torch.randn(5, 256) + 0.5
    error = relative_error(QuantizedLinear.from_float(source, scheme)(x), source(x))
    assert error < (0.1 if scheme.packing else 0.02)
