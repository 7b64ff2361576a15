"""`format="quark"`. tests/round_trips loads the same checkpoints with amd-quark."""

import pytest
import torch
from safetensors.torch import load_file

import narrowbit
from checkpoint import foreign
from checkpoint.support import block, contents, output, quantize_layers, quantized, saved, schemes
from narrowbit._nn import SCHEMES
from tiny_models import tiny_model

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}


def as_quark(model, folder):
    narrowbit.save(model, folder, format="quark")
    return folder


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name not in ("nf4", "fp4")])
def test_every_scheme_comes_back(scheme, tmp_path):
    model = quantized(scheme=scheme, dtype=torch.bfloat16, **SIZES)
    loaded = narrowbit.load(as_quark(model, tmp_path / "first"))
    assert schemes(loaded) == schemes(model)
    assert torch.equal(output(loaded), output(model))
    assert contents(saved(loaded, tmp_path / "second")) == contents(tmp_path / "first")


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (
            "int8-static",
            {
                "weight": (torch.int8, [256, 128]),
                "weight_scale": (torch.float32, [256]),
                "weight_zero_point": (torch.int8, [256]),
                "input_scale": (torch.float32, []),
                "input_zero_point": (torch.int8, []),
            },
        ),
        (
            "int4",
            {
                "weight": (torch.int32, [128, 32]),
                "weight_scale": (torch.float32, [1, 256]),
                "weight_zero_point": (torch.int32, [1, 32]),
            },
        ),
    ],
)
def test_the_tensors_are_those_that_quark_writes(scheme, expected, tmp_path):
    stored = load_file(as_quark(quantized(scheme=scheme, **SIZES), tmp_path) / "model.safetensors")
    own = {name.rpartition(".")[2]: t for name, t in stored.items() if foreign.UP in name}
    assert {name: (t.dtype, list(t.shape)) for name, t in own.items()} == expected
    assert not own["weight_zero_point"].any()


def test_other_schemes_and_float_layers_go_by_exact_names(tmp_path):
    down = "model.layers.0.mlp.down_proj"
    model = quantize_layers(tiny_model(), "int8", {down: "int4"})
    written = block(as_quark(model, tmp_path))
    assert (list(written["layer_quant_config"]), written["exclude"]) == ([down], ["lm_head"])
    assert written["export"]["kv_cache_group"] == []
    assert torch.equal(output(narrowbit.load(tmp_path)), output(model))


@pytest.mark.parametrize("architecture", ["gpt_neox", "mixtral", "bert", "t5"])
def test_other_architectures(architecture, tmp_path):
    model = quantized(architecture, "fp8")
    assert torch.equal(output(narrowbit.load(as_quark(model, tmp_path))), output(model))


def test_fused_projections_that_vllm_cannot_take_are_named(tmp_path):
    model = quantize_layers(tiny_model(), "int8", {foreign.UP: "fp8"})
    with pytest.warns(UserWarning, match=r"vLLM.* one scheme within .*\(gate_proj, up_proj\)"):
        as_quark(model, tmp_path / "mixed")
    with pytest.warns(UserWarning, match=r"vLLM.* whole blocks .*\(q_proj, k_proj, v_proj\)"):
        saved(quantized(scheme="fp8-block"), tmp_path / "blocks")


@pytest.mark.parametrize(
    ("architecture", "scheme", "cause"),
    [
        ("llama", "nf4", "needs to be bitsandbytes for nf4"),
        ("llama", "fp8-block", "needs whole blocks of 128 for fp8-block, but the weight of model"),
        ("gpt2", "int8", "no place for GPT-2's Conv1D"),
    ],
)
def test_what_quark_could_not_load_is_not_written(architecture, scheme, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        as_quark(quantized(architecture, scheme), tmp_path / "model")
    assert not list(tmp_path.iterdir())
