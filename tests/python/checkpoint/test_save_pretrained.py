"""transformers' own `save_pretrained` must not write codes under a float model's config."""

import pytest
import torch

import narrowbit
from checkpoint.support import block, contents, output, quantized, saved, schemes
from narrowbit._checkpoint import mark_quantized
from tiny_models import tiny_model


def test_after_quantize(tmp_path):
    model = narrowbit.quantize(tiny_model(), "fp8")
    model.save_pretrained(tmp_path)
    assert block(tmp_path)["quant_method"] == "compressed-tensors"
    assert torch.equal(output(narrowbit.load(tmp_path)), output(model))


def test_after_load(tmp_path):
    narrowbit.load(saved(quantized(), tmp_path / "first")).save_pretrained(tmp_path / "second")
    assert contents(tmp_path / "second") == contents(tmp_path / "first")


def test_describes_layers_changed_since_loading(tmp_path):
    model = narrowbit.load(saved(quantized(), tmp_path / "first"))
    model.model.layers[0].mlp.down_proj = torch.nn.Linear(160, 64, bias=False)
    model.save_pretrained(tmp_path / "second")
    assert torch.equal(output(narrowbit.load(tmp_path / "second")), output(model))


@pytest.mark.parametrize("part", ["base model", "wrapper"])
def test_when_quantize_saw_another_root(part, tmp_path):
    model = quantized()
    mark_quantized(model.model if part == "base model" else torch.nn.Sequential(model))
    model.save_pretrained(tmp_path)
    assert schemes(narrowbit.load(tmp_path)) == schemes(model)


def test_unmarked_model_is_refused_on_load(tmp_path):
    quantized().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"weight is I8, but config.json has no quantization_"):
        narrowbit.load(tmp_path)
