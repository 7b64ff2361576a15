"""The gate scores 8-bit attention at sizes where a model would leave it to PyTorch."""

import pytest
import torch

import narrowbit
from gating import figures_of, gate_case
from narrowbit import ops
from tiny_models import tiny_model, tiny_tokenizer

TEXT = {"tokenizer": tiny_tokenizer(), "max_tokens": 64, "window": 32}


def settings_of(report):
    return report.cases[0].settings


@pytest.fixture
def damaged(monkeypatch):
    sound = ops.attention
    monkeypatch.setattr(ops, "attention", lambda *given, **named: -50 * sound(*given, **named))


@pytest.mark.usefixtures("damaged")
@pytest.mark.parametrize("optimize", [True, False])
def test_a_damaged_kernel_fails_a_language_model(optimize, device):
    model = tiny_model(initializer_range=0.1).to(device)
    options = {"scheme": "int8-weight", "optimize": optimize, **TEXT}
    plain = narrowbit.gate(model, **options)
    assert plain
    assert "int8_attention" not in settings_of(plain)
    switched = narrowbit.gate(model, attention="int8", **options)
    assert not switched
    assert settings_of(switched)["int8_attention"] == "forced"


def test_a_checkpoint_with_one_switched_block(tmp_path):
    plan = {"version": 1, "rules": [{"pattern": "*", "scheme": "int8-weight"}]}
    plan["attention"] = [{"pattern": "layers.1", "scheme": "int8"}]
    narrowbit.save(narrowbit.quantize(tiny_model(), plan), tmp_path / "saved")
    report = narrowbit.gate(tiny_model(), tmp_path / "saved", **TEXT)
    assert report
    assert "int8_attention: forced" in " ".join(str(report).split())

    heads = torch.randn(3, 1, 2, 32, 16)  # the force ends with the gate
    expected = torch.nn.functional.scaled_dot_product_attention(*heads)
    assert torch.equal(narrowbit.attention(*heads), expected)


def test_it_says_why_the_kernel_never_ran(caplog):
    case = gate_case(tiny_model(head_dim=288), scheme="int8-weight", attention="int8", **TEXT)
    assert case.settings["int8_attention"] == "never ran, as the head size is over 256"
    assert "8-bit attention never ran, as the head size is over 256" in caplog.text


def test_a_pipeline(tmp_path, request):
    pytest.importorskip("diffusers", reason="needs narrowbit[diffusion]")
    pytest.importorskip("torchmetrics", reason="needs narrowbit[diffusion]")
    from lpips_backbones import random_backbone
    from tiny_pipelines import tiny_pipeline

    random_backbone(tmp_path)
    options = {"prompts": "a cat", "size": (32, 32), "steps": 1, "backbone_weights": tmp_path}
    options |= {"scheme": "int8-weight", "options": {"max_sequence_length": 16}}
    sound = gate_case(tiny_pipeline("flux"), attention="int8", **options)
    request.getfixturevalue("damaged")
    broken = gate_case(tiny_pipeline("flux"), attention="int8", **options)
    assert sound.settings["int8_attention"] == "forced"
    assert figures_of(broken)["lpips"] > 10 * figures_of(sound)["lpips"]
