import gc
import json
import logging
import weakref

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.flash_attention import get_target_dtype

import narrowbit
from narrowbit import QuantizedLinear
from narrowbit._nn import SCHEMES
from narrowbit._quantize import quantize_with_report
from narrowbit._selection.listing import abridged
from tiny_models import error_limit, relative_error, tiny_model, token_ids


def two_layers():
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@torch.no_grad()
def test_every_scheme_converts_every_projection(scheme, architecture, device):
    model, ids = tiny_model(architecture).to(device), token_ids(device=device)
    expected = model(ids).logits
    calibration = [ids] if "static" in scheme else None
    assert narrowbit.quantize(model, scheme, calibration=calibration) is model
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    assert len(layers) == {"llama": 14, "gpt2": 8}[architecture]
    assert {layer.weight.dtype for layer in layers} == {SCHEMES[scheme].dtype}
    assert (
        0 < relative_error(model(ids).logits, expected) < error_limit(scheme, int8=0.03, fp8=0.08)
    )


def test_a_cast_model_keeps_its_float_dtype_and_generates(device):
    model = narrowbit.quantize(tiny_model(), "fp8").to(device).bfloat16()
    assert model.dtype == torch.bfloat16
    output = model.generate(token_ids(1, 4, device=device), min_new_tokens=3, max_new_tokens=3)
    assert output.shape == (1, 7)


@pytest.mark.parametrize("bias", [False, True])
def test_the_dtype_survives_a_leading_linear_layer(bias):
    class Projector(nn.Sequential):
        dtype = transformers.PreTrainedModel.dtype

    model = Projector(nn.Linear(8, 8, bias=bias), nn.Linear(8, 8, bias=False)).half()
    narrowbit.quantize(model, "fp8")
    assert model.dtype == torch.float16
    assert isinstance(model[0], QuantizedLinear) == bias


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
@torch.no_grad()
def test_a_whole_model_compiles_to_one_graph(scheme, device):
    torch.compiler.reset()
    model = narrowbit.quantize(tiny_model(num_hidden_layers=1).to(device), scheme)
    ids = token_ids(device=device)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(ids).logits, model(ids).logits, atol=0.01, rtol=0)


@pytest.mark.parametrize("scheme", ["fp8", "nf4"])
@torch.no_grad()
def test_transformers_does_not_initialize_the_layers_again(scheme):
    """It does so to any model that becomes a part of a new one."""
    model, ids = narrowbit.quantize(tiny_model(), scheme), token_ids()
    expected = model(ids).logits
    model.init_weights()
    assert torch.equal(model(ids).logits, expected)


def test_float_weights_are_released():
    model = tiny_model()
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    narrowbit.quantize(model, "int8", calibration=[token_ids()])
    gc.collect()
    assert weight() is None


def test_inference_mode_leaves_ordinary_tensors():
    model = two_layers()
    with torch.inference_mode():
        narrowbit.quantize(model, "int8", calibration=[torch.randn(4, 16)])
    assert not any(tensor.is_inference() for tensor in model.parameters())


def test_without_calibration_the_model_never_runs():
    model = two_layers()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    narrowbit.quantize(model, "int8")


def test_a_device_hook_is_carried_over():
    hooks = pytest.importorskip("accelerate.hooks")
    model, hook = two_layers(), hooks.AlignDevicesHook(execution_device="cpu")
    hooks.add_hook_to_module(model[0], hook)
    narrowbit.quantize(model, "int8")
    assert isinstance(model[0], QuantizedLinear)
    assert model[0]._hf_hook is hook


def test_the_report_is_logged_and_is_json(caplog):
    report = quantize_with_report(tiny_model("gpt_oss"), "int8", skip=["layers.1.*.o_proj"])
    fields = json.loads(json.dumps(report.to_dict()))
    assert fields["quantized_weights"] == 2 * 64 * (64 + 32 + 32 + 64) - 64 * 64
    with caplog.at_level(logging.INFO, "narrowbit"):
        narrowbit.quantize(tiny_model("gpt_oss"), "int8", skip=["layers.1.*.o_proj"])
    assert caplog.messages == report.summary()
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == [
        "Kept 2 layers float (its experts are transposed): model.layers.{0,1}.mlp.experts"
    ]


def test_int4_fits_its_groups_to_each_layer_and_reports_where_it_cannot(caplog):
    sizes = [256, 576, 96, 48, 8]
    model = nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))
    with caplog.at_level(logging.INFO, "narrowbit"):
        narrowbit.quantize(model, "int4")
    assert [layer.weight_scale.shape[1] for layer in model[:3]] == [256 / 128, 576 / 64, 96 / 32]
    assert type(model[3]) is nn.Linear
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", "Quantized 3 layers to int4: 99.5% of the weights"),
        ("INFO", "Fitted 1 layer to int4 (groups of 64): 1"),
        ("INFO", "Fitted 1 layer to int4 (groups of 32): 2"),
        ("WARNING", "Kept 1 layer float (int4 needs a multiple of 32 inputs): 3"),
    ]


def test_names_are_abridged():
    names = [*(f"h.{index}.up" for index in range(4)), "h.1.down", "h.7.down", "h.2.q", "head"]
    assert abridged(names) == "h.{0..3}.up, h.{1,7}.down, h.2.q, head"
    assert abridged(names, limit=1) == "h.{0..3}.up and 3 more"


@pytest.mark.parametrize("stage", ["Sampling text", "Calibrating", "Searching", "Quantizing", None])
@torch.no_grad()
def test_an_interrupt_leaves_the_float_model(stage, monkeypatch):
    """With no stage, the interrupt comes after the layers have been swapped."""

    def interrupt(*_):
        raise KeyboardInterrupt

    def progress(current, done, total):
        if current == stage and done > 2:
            interrupt()

    model, ids = tiny_model(max_position_embeddings=8).train(), token_ids(length=8)
    expected, config = model(ids).logits, model.config.to_dict()
    monkeypatch.setattr("narrowbit._checkpoint.mark_quantized", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize_with_report(model, "int8", calibration="self", progress=progress)
    assert torch.equal(model(ids).logits, expected)
    assert model.config.to_dict() == config
    for module in model.modules():
        assert module.training
        assert not module._forward_hooks
        assert not module._forward_pre_hooks


@pytest.mark.parametrize(
    ("scheme", "options", "error", "message"),
    [
        ("int9", {}, ValueError, "`scheme` is 'int9'"),
        ("fp8-static", {}, ValueError, "`calibration` is None"),
        ("int8-weight", {"calibration": [torch.ones(1, 16)]}, ValueError, "needs to be None"),
        ("nf4", {"calibration": "self"}, ValueError, "needs to be None"),
        ("int4", {}, ValueError, "all of them stay float.*needs a multiple of 32 inputs"),
        ("int8", {"skip": "0"}, TypeError, "`skip` is '0', but needs to be a list"),
        ("int8", {"skip": ["0", "head"]}, ValueError, "'head', which matches no module"),
        ("int8", {"skip": ["*"]}, ValueError, "all of them stay float"),
    ],
)
def test_bad_arguments_are_named(scheme, options, error, message):
    model = two_layers()
    with pytest.raises(error, match=message):
        narrowbit.quantize(model, scheme, **options)
    assert all(type(layer) is nn.Linear for layer in model)


def test_a_model_with_nothing_to_convert_is_an_error():
    with pytest.raises(TypeError, match="`model` is a str"):
        narrowbit.quantize("gpt2", "int8")
    with pytest.raises(ValueError, match="bare Linear"):
        narrowbit.quantize(nn.Linear(4, 4), "int8")
    with pytest.raises(ValueError, match="quantized already"):
        narrowbit.quantize(narrowbit.quantize(two_layers(), "int8"), "fp8")


def test_an_unusable_weight_is_named_unless_it_is_skipped():
    model = two_layers()
    model[1].weight.data[3, 3] = float("nan")
    with pytest.raises(ValueError, match="`1` holds inf or NaN"):
        narrowbit.quantize(model, "int8")
    model[1].to("meta")
    with pytest.raises(ValueError, match="`1` is on device meta"):
        narrowbit.quantize(model, "int8")
    assert type(model[0]) is nn.Linear
    assert type(narrowbit.quantize(model, "int8", skip=["1"])[0]) is QuantizedLinear


@pytest.mark.parametrize("scheme", ["fp8", "nf4"])
def test_flash_attention_does_not_take_the_dtype_of_the_codes(scheme):
    model = narrowbit.quantize(tiny_model(dtype=torch.bfloat16), scheme)
    assert get_target_dtype(torch.zeros(1), model.model.layers[0].self_attn) == torch.bfloat16
