"""Checkpoints cross to and from plain transformers with the real compressed-tensors package."""

import pytest
import torch

import narrowbit
from checkpoint.support import (
    assert_same_tensors,
    output,
    quantize_layers,
    quantized,
    run_peer,
    saved,
    schemes,
)
from narrowbit._nn import SCHEMES
from plans.support import plan_of
from tiny_models import relative_error, tiny_model, token_ids

pytest.importorskip("compressed_tensors", reason="needs the compressed-tensors package")
pytestmark = pytest.mark.filterwarnings("ignore:vLLM will refuse")

# Their simulation of grouped activations needs whole groups.
SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 1}
DOWN = "model.layers.0.mlp.down_proj"
MIXED = {DOWN: "int8-weight", "model.layers.0.self_attn.o_proj": "fp8"}
PLAN = plan_of({"down_proj": "float", "self_attn": "int8-weight", "*": "int4"})
HELD = [name for name, scheme in SCHEMES.items() if scheme.packing in (None, "int4")]
OURS = {
    **{name: lambda name=name: quantized(scheme=name, **SIZES) for name in HELD},
    "mixed": lambda: quantize_layers(tiny_model(**SIZES), "int8", MIXED),
    "plan": lambda: narrowbit.quantize(tiny_model(**SIZES), PLAN),
    "tied": lambda: quantized(tie_word_embeddings=True),
    "bert": lambda: quantized("bert"),
    "t5": lambda: quantized("t5"),
    "gpt_neox": lambda: quantized("gpt_neox"),
    "mixtral": lambda: quantized("mixtral", "fp8-weight"),
    "int4 with fitted groups": lambda: quantized(scheme="int4"),
    "int4 and int8": lambda: quantize_layers(tiny_model(**SIZES), "int4", {DOWN: "int8-weight"}),
    "int4 experts": lambda: narrowbit.quantize(
        quantized("mixtral", "int8-weight", **SIZES), "int4"
    ),
    "int4 gpt_neox": lambda: quantized("gpt_neox", "int4"),
    "int4 bf16": lambda: quantized(scheme="int4", dtype=torch.bfloat16, **SIZES),
}
PRESETS = {"W8A8": "int8", "FP8": "fp8-static (per tensor)", "FP8_DYNAMIC": "fp8"}
PRESETS |= {"FP8_BLOCK": "fp8-block", "W4A16": "int4", "W4A16_ASYM": "int4 (zero points)"}
PRESETS |= {"W8A16": "int8-weight (groups of 128)"}


def tolerance(model):
    if model.dtype == torch.bfloat16:
        return 0.05  # they also round scales and decoded weights to bf16
    used = set(schemes(model).values())
    if SCHEMES["int8"] in used:
        return 0.03  # their per-token scale divides by 127.5 and ours by 127
    if all(scheme.activations == "float" for scheme in used):
        return 1e-5
    return 0.005  # a last-bit difference can move an input to the next code


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("interchange")
    for name, build in OURS.items():
        saved(build(), root / "ours" / name)
    saved(quantized("gpt2", "fp8"), root / "ours" / "gpt2")
    tiny_model(**SIZES).save_pretrained(root / "float")
    tiny_model(**SIZES, dtype=torch.bfloat16).save_pretrained(root / "float-bf16")
    sources = dict.fromkeys(PRESETS, "float") | {"FP8_DYNAMIC": "float-bf16"}
    recipes = {name: {"source": root / source, "preset": name} for name, source in sources.items()}
    run_peer(root, recipes, token_ids())
    return root


def their_output(root, name):
    return torch.load(root / "results.pt")[name]


@pytest.mark.parametrize("name", OURS)
def test_ours_loads_there(root, name):
    theirs, model = their_output(root, name), OURS[name]()
    assert isinstance(theirs, torch.Tensor), theirs
    assert relative_error(theirs, output(model)) < tolerance(model)


def test_conv1d_is_refused_there_and_not_misread(root):
    assert "conv1d_needs_narrowbit" in str(their_output(root, "gpt2"))


@pytest.mark.parametrize("preset", PRESETS)
def test_theirs_loads_here(root, preset, tmp_path):
    model = narrowbit.load(root / "theirs" / preset)
    assert {scheme.name for scheme in schemes(model).values()} == {PRESETS[preset]}
    assert relative_error(output(model), their_output(root, preset)) < tolerance(model)
    assert {model.get_submodule(path).weight_scale.dtype for path in schemes(model)} == {
        torch.float32
    }
    assert_same_tensors(saved(model, tmp_path), root / "theirs" / preset)
