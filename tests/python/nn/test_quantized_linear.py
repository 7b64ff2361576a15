import copy
import pickle

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from narrowbit import QuantizedLinear
from narrowbit._nn import SCHEMES, Scheme
from tiny_models import error_limit, relative_error

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def quantized(scheme, device="cpu", *, source=None, dtype=torch.float32):
    source = source or nn.Linear(224, 136, device=device, dtype=dtype)
    description = SCHEMES[scheme]
    input_scale = 4.5 / description.max_code if description.activations == "static" else None
    return QuantizedLinear.from_float(source, scheme, input_scale=input_scale)


def stored_bits(layer):
    state = {name: tensor for name, tensor in layer.state_dict().items() if name != "bias"}
    return {name: (t.dtype, t.cpu().view(torch.uint8).tolist()) for name, t in state.items()}


@every_scheme
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_output_is_close_to_the_float_layers(scheme, dtype, device):
    source = nn.Linear(224, 136, device=device, dtype=dtype)
    input = torch.randn(3, 5, 224, device=device, dtype=dtype)
    output = quantized(scheme, source=source)(input)
    assert (output.dtype, output.shape) == (dtype, (3, 5, 136))
    assert 0 < relative_error(output, source(input)) < error_limit(scheme, int8=0.02, fp8=0.05)


@every_scheme
def test_dequantize_gives_the_weight_back(scheme, device):
    source = nn.Linear(224, 136, device=device)
    weight = quantized(scheme, source=source).dequantize(torch.float16)
    assert weight.dtype == torch.float16
    assert relative_error(weight, source.weight) < error_limit(scheme, int8=0.01, fp8=0.04)


@every_scheme
def test_a_new_layer_holds_zeros(scheme, device):
    layer = QuantizedLinear(224, 136, scheme=scheme, device=device)
    assert not layer(torch.randn(3, 224, device=device)).any()


def test_conv1d_is_transposed(device):
    source = Conv1D(24, 40).to(device)
    nn.init.normal_(source.bias, std=0.1)
    layer = quantized("int8", source=source)
    input = torch.randn(7, 40, device=device)
    assert (layer.in_features, layer.out_features) == (40, 24)
    assert relative_error(layer(input), source(input)) < 0.02


def test_a_misaligned_weight_is_taken():
    """The safetensors file of GPT-2 maps its weights like this."""
    source = nn.Linear(16, 8)
    expected = stored_bits(quantized("int8", source=source))
    memory = bytearray(b"\0" + source.weight.detach().numpy().tobytes())
    source.weight.data = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(8, 16)
    assert stored_bits(quantized("int8", source=source)) == expected


@pytest.mark.parametrize(
    ("scheme", "scales"),
    [
        ("int8", {"weight_scale": (136, 1)}),
        ("fp8-static", {"weight_scale": (136, 1), "input_scale": (1,)}),
        ("fp8-block", {"weight_scale": (2, 2)}),
        (Scheme("per-tensor", torch.int8, "tensor", "token"), {"weight_scale": (1,)}),
    ],
)
def test_state_dict_is_that_of_compressed_tensors(scheme, scales):
    layer = QuantizedLinear(224, 136, scheme=scheme, device="meta", dtype=torch.bfloat16)
    assert {name: (t.dtype, t.shape) for name, t in layer.state_dict().items()} == {
        "weight": (layer.scheme.dtype, (136, 224)),
        "bias": (torch.bfloat16, (136,)),
        **{name: (torch.float32, shape) for name, shape in scales.items()},
    }


@every_scheme
def test_zero_rows_give_the_bias_and_no_rows_give_none(scheme, device):
    layer = quantized(scheme, device, dtype=torch.bfloat16)
    input = torch.randn(4, 224, device=device, dtype=torch.bfloat16)
    input[2] = 0
    assert torch.equal(layer(input)[2], layer.bias)
    assert layer(input[:0]).shape == (0, 136)


@pytest.mark.parametrize("scheme", ["int8", "fp8-static", "nf4", "int4"])
@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda model: model.to(torch.bfloat16), torch.bfloat16),
        (nn.Module.half, torch.float16),
        (lambda model: model.half().float(), torch.float32),
        (lambda model: model.type(torch.float16), torch.float16),
    ],
)
def test_casts_touch_only_the_bias(scheme, cast, dtype, device):
    layer = quantized(scheme, device)
    before = stored_bits(layer)
    cast(nn.Sequential(layer))
    assert stored_bits(layer) == before
    assert layer.bias.dtype == dtype


@pytest.mark.parametrize("scheme", ["fp8-static", "nf4", "int4"])
def test_a_move_with_a_cast_moves_everything(scheme, device):
    layer = quantized(scheme)
    before = stored_bits(layer)
    layer.to(device, torch.float16)
    assert stored_bits(layer) == before
    assert {tensor.device.type for tensor in layer.parameters()} == {device}
    layer.to("meta", torch.bfloat16)
    assert all(tensor.is_meta for tensor in layer.parameters())
    assert layer.weight.dtype == SCHEMES[scheme].dtype


@every_scheme
def test_copies_and_loaded_layers_give_the_same_output(scheme, device):
    layer = quantized(scheme, device)
    loaded = quantized(scheme, device)
    loaded.load_state_dict(layer.state_dict())
    assigned = QuantizedLinear(224, 136, scheme=scheme, device="meta")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    input = torch.randn(3, 224, device=device)
    for other in (loaded, assigned, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(input), layer(input))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.randn(136, 224)}, r"`weight` is torch.float32, but needs .*int8"),
        ({"weight": torch.zeros(136, 224).to(torch.float8_e4m3fn)}, "`weight` is torch.float8"),
        ({"weight_scale": torch.ones(136)}, r"`weight_scale` has shape \[136\]"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    layer = quantized("int8")
    before = stored_bits(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({**quantized("int8").state_dict(), **change}, strict=False)
    assert stored_bits(layer) == before


def test_assigned_scales_become_fp32():
    layer = quantized("int8")
    state = {**layer.state_dict(), "weight_scale": layer.weight_scale.bfloat16()}
    layer.load_state_dict(state, assign=True)
    assert layer.weight_scale.dtype == torch.float32


@pytest.mark.parametrize("scheme", ["int8", "fp8-static", "nf4", "int4"])
def test_codes_and_scales_are_offloaded_together(scheme, device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(quantized(scheme, device))
    input = torch.randn(3, 224, device=device)
    expected = model(input)
    in_memory = accelerate.cpu_offload(copy.deepcopy(model), torch.device(device))
    on_disk = accelerate.disk_offload(model, tmp_path, torch.device(device))
    for offloaded in (in_memory, on_disk):
        assert torch.equal(offloaded(input), expected)
        assert all(tensor.is_meta for tensor in offloaded.parameters())


@every_scheme
def test_gradients_reach_the_input_and_the_bias_with_no_float_weight_kept(scheme, device):
    layer = quantized(scheme, device)
    input = torch.randn(3, 224, device=device, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        output = layer(input)
    assert kept
    assert {t.data_ptr() for t in kept} <= {t.data_ptr() for t in layer.parameters()}
    output.sum().backward()
    weight = layer.dequantize()
    torch.testing.assert_close(input.grad, weight.sum(0).expand(3, -1), atol=1e-3, rtol=1e-3)
    assert layer.bias.grad.eq(3).all()


@every_scheme
@pytest.mark.parametrize("grad", [False, True])
def test_compiles_to_one_graph(scheme, grad, device):
    torch.compiler.reset()
    layer = quantized(scheme, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(grad):
        for rows in (1, 7, 130):
            input = torch.randn(rows, 224, device=device)
            assert torch.equal(compiled(input), layer(input))


@every_scheme
@pytest.mark.parametrize("rows", [1, 130])
@torch.no_grad()
def test_a_cuda_graph_replays_on_new_input(scheme, rows, cuda):
    layer = quantized(scheme, source=nn.Linear(512, 256, device=cuda, dtype=torch.bfloat16))
    input = torch.randn(rows, 512, device=cuda, dtype=torch.bfloat16)
    layer(input)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(input)
    input.copy_(torch.randn_like(input))
    graph.replay()
    assert torch.equal(output, layer(input))


@pytest.mark.parametrize(
    ("scheme", "input_scale", "message"),
    [
        ("int7", None, "`scheme` is 'int7', but needs to be one of int8, fp8"),
        ("int8", 0.1, "needs a static scheme"),
        ("int8-static", None, "`input_scale` is None"),
        ("int8-static", 0.0, "above 0"),
        ("int8-static", float("nan"), "finite"),
        ("int8-static", torch.ones(2), "one finite number"),
    ],
)
def test_from_float_names_a_bad_argument(scheme, input_scale, message):
    with pytest.raises(ValueError, match=message):
        QuantizedLinear.from_float(nn.Linear(4, 4), scheme, input_scale=input_scale)


def test_what_only_suits_a_float_layer_is_refused():
    layer = quantized("fp8")
    with pytest.raises(TypeError, match="cannot be initialized at random"):
        layer.reset_parameters()
    with pytest.raises(TypeError, match="DataParallel cannot replicate"):
        layer._replicate_for_data_parallel()
    with pytest.raises(TypeError, match="`module` is a QuantizedLinear"):
        QuantizedLinear.from_float(layer, "nf4")


def test_from_float_refuses_what_it_cannot_stand_in_for():
    with pytest.raises(TypeError, match="`module` is a Conv1d"):
        QuantizedLinear.from_float(nn.Conv1d(4, 4, 1), "int8")
    with pytest.raises(ValueError, match="float64"):
        QuantizedLinear.from_float(nn.Linear(4, 4).double(), "int8")


@pytest.mark.parametrize("scheme", ["int8", "fp8-block", "nf4", "int4"])
@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_from_float_refuses_a_weight_that_is_not_finite(scheme, value):
    source = nn.Linear(32, 4)
    source.weight.data[1, 2] = value
    with pytest.raises(ValueError, match="inf or NaN"):
        QuantizedLinear.from_float(source, scheme)
