"""transformers' own `save_pretrained` must not write codes under a float model's config."""

import pytest
import torch

import narrowbit
from checkpoint.support import block, contents, output, quantized, saved, schemes
from narrowbit._checkpoint import mark_quantized
from tiny_models import tiny_model


@pytest.mark.parametrize(
    ("scheme", "method"),
    [("fp8", "compressed-tensors"), ("int4", "compressed-tensors"), ("nf4", "bitsandbytes")],
)
def test_after_quantize(scheme, method, tmp_path):
    model = narrowbit.quantize(tiny_model(), scheme)
    model.save_pretrained(tmp_path)
    assert block(tmp_path)["quant_method"] == method
    assert torch.equal(output(narrowbit.load(tmp_path)), output(model))


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
@pytest.mark.parametrize("original_format", [True, False])
def test_after_load(scheme, original_format, tmp_path):
    model = narrowbit.load(saved(quantized(scheme=scheme), tmp_path / "first"))
    model.save_pretrained(tmp_path / "second", save_original_format=original_format)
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


def test_schemes_that_no_format_holds_together_run_but_are_not_saved(tmp_path):
    model = narrowbit.quantize(tiny_model(), "int8", skip=["mlp"])
    assert output(narrowbit.quantize(model, "nf4")).isfinite().all()
    for save in (model.save_pretrained, lambda folder: narrowbit.save(model, folder)):
        with pytest.raises(ValueError, match="int8 and nf4 layers, which no format holds together"):
            save(tmp_path)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("scheme", "format"), [("nf4", "compressed-tensors"), ("int4", "bitsandbytes")]
)
def test_a_format_that_cannot_hold_the_scheme_is_refused(scheme, format, tmp_path):
    with pytest.raises(ValueError, match=f"format is '{format}', but needs to be .* for {scheme}"):
        narrowbit.save(quantized(scheme=scheme), tmp_path, format=format)


@pytest.mark.parametrize(("scheme", "dtype"), [("int8", "I8"), ("nf4", "U8"), ("int4", "I32")])
def test_unmarked_model_is_refused_on_load(scheme, dtype, tmp_path):
    quantized(scheme=scheme).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"is {dtype}, but config.json has no quantization_"):
        narrowbit.load(tmp_path)
