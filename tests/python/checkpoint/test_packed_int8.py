"""`int8-weight` is stored as vLLM and compressed-tensors' `W8A16` preset have it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import narrowbit
from checkpoint.support import block, output, quantized, saved, schemes
from tiny_models import tiny_model

DOWN = "model.layers.0.mlp.down_proj"


def weight_of(layer):
    """In plain PyTorch for 8 bits, and by the layer's own product for 4."""
    if layer.scheme.packing:
        return layer(torch.eye(layer.in_features)).T
    return layer.weight.float() * layer.weight_scale.view(-1, 1)


def decoded_by_transformers(folder):
    pytest.importorskip("compressed_tensors", reason="needs the compressed-tensors package")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    output(model)  # the first call decodes the weights
    return model


def test_a_mixed_model_has_the_same_weights_in_transformers(tmp_path):
    model = narrowbit.quantize(tiny_model(), "int4", skip=["self_attn", DOWN])
    narrowbit.quantize(model, "int8-weight", skip=["self_attn"])
    narrowbit.quantize(model, "int8", skip=["o_proj"])
    written = block(saved(model, tmp_path))
    assert written["format"] == "mixed-precision"
    assert {
        (group["weights"]["num_bits"], group["input_activations"] is None, group["format"])
        for group in written["config_groups"].values()
    } == {(4, True, "pack-quantized"), (8, True, "pack-quantized"), (8, False, "int-quantized")}

    theirs = decoded_by_transformers(tmp_path)
    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            ours = weight_of(layer) if path in schemes(model) else layer.weight
            assert torch.equal(theirs.get_submodule(path).weight, ours), path
    assert torch.equal(output(narrowbit.load(tmp_path)), output(model))


def test_a_width_that_fills_no_whole_word_is_padded(tmp_path):
    model = quantized(scheme="int8-weight", intermediate_size=70)
    packed = load_file(saved(model, tmp_path) / "model.safetensors")[f"{DOWN}.weight_packed"]
    assert (packed.dtype, packed.shape) == (torch.int32, (64, 18))
    assert torch.equal(output(narrowbit.load(tmp_path)), output(model))
    theirs = decoded_by_transformers(tmp_path).get_submodule(DOWN)
    assert torch.equal(theirs.weight, weight_of(model.get_submodule(DOWN)))


def test_offloading_to_disk_asks_for_a_folder(tmp_path):
    others = ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head")
    places = dict.fromkeys(others, "cpu") | {"model.layers": "disk"}
    with pytest.raises(ValueError, match="offload_folder"):
        narrowbit.load(saved(quantized(scheme="int8-weight"), tmp_path), device_map=places)
