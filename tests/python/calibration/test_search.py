"""What calibration makes of outliers, ranges and layers that it never sees."""

import copy

import pytest
import torch
from torch import nn

import narrowbit
from narrowbit._calibration.outliers import choose_weight_only
from narrowbit._quantize import quantize_with_report
from tiny_models import relative_error, tiny_model, token_ids


def plant_outlier(norm, *layers):
    """Makes a channel 200 times larger, and another dead."""
    norm.weight.data[3] *= 200
    norm.weight.data[5] = 0
    for layer in layers:
        layer.weight.data[:, 3] /= 200


@pytest.mark.parametrize("scheme", ["int8", "int8-static"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@torch.no_grad()
def test_smoothing_removes_the_harm_of_outlier_channels(scheme, dtype, device):
    model, unseen = tiny_model(dtype=dtype).to(device), token_ids(seed=9, device=device)
    for block in model.model.layers:
        attention, mlp = block.self_attn, block.mlp
        plant_outlier(block.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj)
        plant_outlier(block.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
    expected = model(unseen).logits
    plain = narrowbit.quantize(copy.deepcopy(model), "int8")
    narrowbit.quantize(model, scheme, calibration=[token_ids(16, 128)])
    assert relative_error(plain(unseen).logits, expected) > 0.1
    assert relative_error(model(unseen).logits, expected) < 0.04


@torch.no_grad()
def test_an_outlier_that_cannot_be_smoothed_is_left_weight_only(device):
    model = nn.Sequential(nn.Linear(32, 32), *(nn.Linear(32, 32) for _ in range(10))).to(device)
    model[0].weight[:, 3] /= 200
    input = torch.randn(64, 32)
    input[:, 3] *= 200
    report = quantize_with_report(model, "int8", calibration=[input])
    assert report.weight_only == ["0"]
    assert [layer.scheme.name for layer in model[:2]] == ["int8-weight", "int8"]
    assert "9.1% of the quantized weights: 0" in report.summary()[-1]


def test_weight_only_layers_keep_to_the_budget_and_to_fused_groups():
    sizes = {"a.q_proj": 3, "a.k_proj": 2, "a.v_proj": 2, "big": 11, "next": 4, "fine": 1, "z": 77}
    gains = {"a.k_proj": 0.5, "big": 9.0, "next": 0.1, "fine": 1e-4}
    assert choose_weight_only(gains, sizes) == {"a.q_proj", "a.k_proj", "a.v_proj"}


class Experts(nn.ModuleDict):
    def __init__(self, *names):
        super().__init__({name: nn.Linear(8, 8) for name in names})

    def forward(self, *inputs):
        return [layer(input) for layer, input in zip(self.values(), inputs, strict=False)]


@pytest.mark.parametrize(("scheme", "top_code"), [("int8-static", 127), ("fp8-static", 224)])
def test_static_scales_span_all_inputs_and_fused_layers(scheme, top_code, device):
    model = Experts("q_proj", "k_proj", "other").to(device)
    batches = [
        tuple(torch.full((2, 8), value) for value in row)
        for row in [(1.0, -5.0, 2.0), (3.0, 1.0, 1.0)]
    ]
    narrowbit.quantize(model, scheme, calibration=batches)
    scales = [layer.input_scale.item() * top_code for layer in model.values()]
    assert scales == pytest.approx([5, 5, 2])


def test_an_unreached_layer_is_reported_or_named_in_an_error():
    inputs = [(torch.randn(4, 8), torch.randn(4, 8), torch.randn(0, 8))]
    model = Experts("a", "b", "idle")
    with pytest.raises(ValueError, match="no nonzero input to `idle`"):
        narrowbit.quantize(model, "int8-static", calibration=inputs)
    assert quantize_with_report(model, "int8", calibration=inputs).unreached == ["idle"]
    assert model["idle"](torch.randn(4, 8)).isfinite().all()


def test_a_non_finite_activation_is_named():
    inputs = [(torch.randn(4, 8), torch.full((4, 8), float("inf")))]
    with pytest.raises(ValueError, match="gives `b` an input with inf or NaN"):
        narrowbit.quantize(Experts("a", "b"), "int8", calibration=inputs)
