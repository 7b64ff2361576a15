"""Checkpoints cross to and from plain transformers with the real bitsandbytes package."""

import pytest
import torch
from safetensors.torch import load_file

import narrowbit
from checkpoint.support import block, output, quantized, run_peer, saved, schemes
from tiny_models import relative_error, tiny_model, token_ids

pytest.importorskip("bitsandbytes", reason="needs the bitsandbytes package")

NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
# On a CPU with AVX-512, bitsandbytes 0.50 decodes wrongly where a block crosses the end of a row.
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}
OURS = {
    "nf4": lambda: quantized(scheme="nf4", **SIZES),
    "fp4": lambda: quantized(scheme="fp4", **SIZES),
    "bf16": lambda: quantized(scheme="nf4", dtype=torch.bfloat16, **SIZES),
    "tied": lambda: quantized(scheme="nf4", tie_word_embeddings=True, **SIZES),
    "gpt2 with a float layer": lambda: narrowbit.quantize(
        tiny_model("gpt2"), "nf4", skip=["h.0.mlp.c_fc"]
    ),
    "gpt_neox": lambda: quantized("gpt_neox", "nf4", intermediate_size=128),
    "bert below a head": lambda: narrowbit.quantize(
        tiny_model("bert", intermediate_size=128), "nf4", skip=["pooler"]
    ),
    "t5": lambda: quantized("t5", "nf4"),
    "mixtral": lambda: quantized("mixtral", "nf4"),
}
THEIRS = {
    "their nf4": ("llama", NF4, "nf4"),
    "their defaults": ("llama", {}, "fp4 (fp32 scales)"),
    "their bf16 storage": ("llama", {**NF4, "bnb_4bit_quant_storage": "bfloat16"}, "nf4"),
    "their fp32 storage": ("llama", {**NF4, "bnb_4bit_quant_storage": "float32"}, "nf4"),
    "their blocks of 128": ("llama", {"blocksize": 128}, "fp4 (blocks of 128)"),
    "their skip list": ("llama", {**NF4, "llm_int8_skip_modules": ["o_proj", "lm_head"]}, "nf4"),
    "their quantized head": ("llama", {**NF4, "llm_int8_skip_modules": []}, "nf4"),
    "their gpt2": ("gpt2", NF4, "nf4"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("bitsandbytes")
    for name, build in OURS.items():
        saved(build(), root / "ours" / name)
    tiny_model(**SIZES).save_pretrained(root / "llama")
    tiny_model("gpt2").save_pretrained(root / "gpt2")
    recipes = {name: {"source": root / own[0], **own[1]} for name, own in THEIRS.items()}
    run_peer(root, recipes, token_ids())
    return root


def their_output(root, name):
    theirs = torch.load(root / "results.pt")[name]
    assert isinstance(theirs, torch.Tensor), theirs
    return theirs


@pytest.mark.parametrize("name", OURS)
def test_ours_loads_there(root, name):
    tolerance = 0.02 if name == "bf16" else 1e-5
    assert relative_error(their_output(root, name), output(OURS[name]())) < tolerance


def test_our_files_are_laid_out_as_theirs(root):
    ours, theirs = root / "ours" / "nf4", root / "theirs" / "their nf4"
    our_tensors, their_tensors = (load_file(own / "model.safetensors") for own in (ours, theirs))
    assert our_tensors.keys() == their_tensors.keys()
    for name, tensor in our_tensors.items():
        assert (tensor.dtype, tensor.dim()) == (
            their_tensors[name].dtype,
            their_tensors[name].dim(),
        )
        if name.endswith("quant_map"):
            assert torch.equal(tensor, their_tensors[name])
    assert block(ours) == {**block(theirs), "llm_int8_skip_modules": ["lm_head"]}


@pytest.mark.parametrize("name", THEIRS)
def test_theirs_loads_here(root, name, tmp_path, caplog):
    model = narrowbit.load(root / "theirs" / name)
    assert not caplog.records
    assert {scheme.name for scheme in schemes(model).values()} == {THEIRS[name][2]}
    assert relative_error(output(model), their_output(root, name)) < 1e-5
    assert torch.equal(output(narrowbit.load(saved(model, tmp_path))), output(model))


def test_their_files_are_saved_again_with_the_same_tensors(root, tmp_path):
    saved(narrowbit.load(root / "theirs" / "their nf4"), tmp_path)
    again = load_file(tmp_path / "model.safetensors")
    for name, tensor in load_file(root / "theirs" / "their nf4" / "model.safetensors").items():
        assert torch.equal(again[name], tensor), name


def test_another_storage_dtype_can_be_offloaded(root, tmp_path):
    name = "their bf16 storage"
    places = {"model": "disk", "lm_head": "cpu"}
    model = narrowbit.load(root / "theirs" / name, device_map=places, offload_folder=tmp_path)
    assert relative_error(output(model), their_output(root, name)) < 1e-5
