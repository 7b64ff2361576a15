import copy

import pytest
import torch

import narrowbit
from narrowbit._calibration.inputs import Batch
from narrowbit._quality.layer_errors import ROWS, LayerProbe
from tiny_models import relative_error, tiny_model, token_ids


@torch.no_grad()
def layer_errors(reference, candidate, *, smoothing=True):
    example, probe = Batch((token_ids(2, 64),), {}), LayerProbe()
    with probe.recording(reference):
        example.run(reference)
    if smoothing:
        probe.expect_smoothing(reference, example)
    return {layer.name: layer.error for layer in probe.errors(candidate)}


def with_outliers(architecture):
    model = tiny_model(architecture, initializer_range=0.1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 and name.endswith("weight"):
                parameter[::8] *= 10
            if name.endswith(("v_proj.weight", "up_proj.weight")):
                parameter[::8] *= 10
    return model


@torch.no_grad()
def test_a_layer_is_tried_on_the_inputs_of_the_reference(device):
    reference = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).to(device)
    candidate = narrowbit.quantize(copy.deepcopy(reference), "nf4", skip=["2"])
    rows, probe = torch.randn(ROWS, 64, device=device), LayerProbe()
    with probe.recording(reference, calls=2):
        for part in (*rows.chunk(2), 100 * rows):
            reference(part)
    first, second = probe.errors(candidate, prefix="model.")
    assert (first.name, second.name, second.scheme) == ("model.0", "model.1", "nf4")
    hidden = reference[0](rows)
    expected = relative_error(candidate[1](hidden), reference[1](hidden))
    assert second.error == pytest.approx(expected, rel=1e-3)
    assert not reference[0]._forward_hooks


@pytest.mark.parametrize("architecture", ["llama", "gemma", "gpt2"])
def test_smoothing_is_no_error(architecture, device):
    reference = with_outliers(architecture).to(device)
    candidate = narrowbit.quantize(copy.deepcopy(reference), "int8", calibration=[token_ids()])
    assert max(layer_errors(reference, candidate, smoothing=False).values()) > 0.3
    assert max(layer_errors(reference, candidate).values()) < 0.04


@pytest.mark.parametrize(
    ("name", "calibration"), [("mlp.up_proj", None), ("self_attn.q_proj", [token_ids()])]
)
def test_a_damaged_scale_shows_in_its_own_layer(name, calibration):
    reference, name = with_outliers("llama"), f"model.layers.0.{name}"
    candidate = narrowbit.quantize(copy.deepcopy(reference), "int8", calibration=calibration)
    candidate.get_submodule(name).weight_scale.data *= 2
    errors = layer_errors(reference, candidate)
    assert errors.pop(name) == pytest.approx(1, abs=0.05)
    assert max(errors.values()) < 0.1


def test_experts_count_as_one_layer():
    reference = tiny_model("mixtral")
    errors = layer_errors(reference, narrowbit.quantize(copy.deepcopy(reference), "int8"))
    assert 0.001 < errors["model.layers.1.mlp.experts"] < 0.05


def test_layers_of_another_size_are_left_out():
    candidate = narrowbit.quantize(tiny_model(intermediate_size=96), "int8")
    errors = layer_errors(tiny_model(), candidate)
    assert {name.split(".")[3] for name in errors} == {"self_attn"}
