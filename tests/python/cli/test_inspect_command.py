import json
import logging
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import narrowbit
from checkpoint import foreign
from checkpoint.support import UP, edited_json, edited_tensors, quantized, saved, schemes
from narrowbit._checkpoint.files import StoredTensor
from tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:vLLM will refuse", "ignore:.*does not apply")
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def inspect(run, tmp_path):
    def inspect(*options):
        outcome = run("inspect", tmp_path, "--json", *options)
        report = json.loads(outcome.out)
        assert outcome.status == (2 if report["problems"] else 0)
        if report["problems"]:
            [line] = outcome.err.splitlines()
            assert "would not load" in line
            with pytest.raises((ValueError, OSError, RuntimeError)):
                narrowbit.load(tmp_path)
        else:
            narrowbit.load(tmp_path)
        return report

    return inspect


def assert_one_each(problems, *causes):
    assert len(problems) == len(causes), problems
    for cause in causes:
        assert sum(cause in problem for problem in problems) == 1, (cause, problems)


@pytest.mark.parametrize(
    ("scheme", "format", "bits"),
    [
        ("int8", "compressed-tensors", 8 + 32 / 64),
        ("int4", "compressed-tensors", 4 + 16 / 64 + 128 / (160 * 64)),
        ("nf4", "bitsandbytes", None),
    ],
)
def test_report(scheme, format, bits, inspect, device, caplog, tmp_path):
    model = quantized(scheme=scheme, dtype=torch.bfloat16, tie_word_embeddings=True)
    saved(model, tmp_path)
    report = inspect("--device", device)
    assert (report["format"], report["dtype"], report["warnings"]) == (format, "bfloat16", [])
    assert report["weights"] == tiny_model(tie_word_embeddings=True).num_parameters()
    size = (tmp_path / "model.safetensors").stat().st_size
    assert report["times_smaller"] == pytest.approx(2 * report["weights"] / size)
    named = {path: layer["scheme"] for path, layer in report["layers"].items()}
    assert named == {"lm_head": "bfloat16", **{p: own.name for p, own in schemes(model).items()}}

    own = [t for name, t in load_file(tmp_path / "model.safetensors").items() if UP in name]
    up = report["layers"][UP]
    assert up["shape"] == [160, 64]
    assert up["bits"] == pytest.approx(bits or 8 * sum(t.nbytes for t in own) / (160 * 64))
    layer = model.get_submodule(UP).to(device)
    for tokens, kernel in up["kernels"].items():
        with caplog.at_level(logging.DEBUG, "narrowbit"):
            layer(torch.ones(int(tokens), 64, dtype=torch.bfloat16, device=device))
        assert caplog.messages[-1].endswith(f": {kernel}")


@pytest.mark.parametrize("name", foreign.VARIANTS)
def test_foreign_formats(name, run, tmp_path):
    variant = foreign.VARIANTS[name]
    foreign.write(variant, tmp_path)
    report = json.loads(run("inspect", tmp_path, "--json").out)
    assert (report["format"], report["problems"]) == (variant.block["quant_method"], [])
    assert report["layers"][foreign.UP]["scheme"] == variant.scheme
    assert any("does not apply" in line for line in report["warnings"]) == bool(variant.unapplied)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "t5", "bert", "mixtral"])
def test_float_checkpoint(architecture, inspect, tmp_path):
    tiny_model(architecture).save_pretrained(tmp_path)
    report = inspect()
    assert (report["format"], report["problems"], report["warnings"]) == ("float", [], [])
    assert report["times_smaller"] == pytest.approx(0.5, abs=0.01)
    assert {(own["scheme"], own["bits"]) for own in report["layers"].values()} == {("float32", 32)}


def test_text_is_as_short_for_a_deep_model(run, tmp_path):
    texts = [
        run("inspect", saved(quantized(num_hidden_layers=depth), tmp_path / str(depth))).out
        for depth in (3, 12)
    ]
    assert len(texts[0].splitlines()) == len(texts[1].splitlines())
    assert "int8: 84 layer(s)" in texts[1]
    assert "160x64  model.layers.{0..11}.mlp.up_proj\n" in texts[1]
    assert texts[1].endswith("No problem found\n")


@pytest.mark.parametrize(("scheme", "is_grouped"), [("fp8", True), ("nf4", False)])
def test_experts(scheme, is_grouped, inspect, run, tmp_path):
    saved(narrowbit.quantize(tiny_model("mixtral"), scheme), tmp_path)
    assert narrowbit.load(tmp_path).model.layers[1].mlp.experts.is_stacked == is_grouped
    report = inspect()
    layer = report["layers"]["model.layers.1.mlp.experts.3.w2"]
    assert (report["problems"], report["warnings"], layer["scheme"]) == ([], [], scheme)
    assert (layer["kernels"]["1"] == "grouped_matmul") == is_grouped
    assert "model.layers.{0,1}.mlp.experts.*.w2 (8 layers)" in run("inspect", tmp_path).out


def test_one_tensor_is_read_at_a_time(run, monkeypatch, tmp_path):
    saved(quantized(), tmp_path)
    read, alive, most = StoredTensor.read, torch.utils.weak.WeakIdKeyDictionary(), []

    def watched(*arguments):
        tensor = read(*arguments)
        alive[tensor] = True
        most.append(len(alive))
        return tensor

    monkeypatch.setattr(StoredTensor, "read", watched)
    assert run("inspect", tmp_path).status == 0
    assert max(most) == 1


def test_every_damaged_layer_is_named(inspect, run, tmp_path):
    saved(quantized(), tmp_path)
    attention = "model.layers.0.self_attn"
    with edited_tensors(tmp_path) as tensors:
        del tensors[f"{UP}.weight_scale"], tensors["model.norm.weight"]
        tensors[f"{DOWN}.weight_scale"][3] = torch.nan
        tensors[f"{attention}.q_proj.weight_scale"] = torch.ones(5, 1)
        tensors[f"{attention}.k_proj.input_scale"] = torch.ones(1)
        tensors["lm_head.weight"][0, 0] = torch.inf
        tensors["notes"] = torch.ones(1)
    (tmp_path / "generation_config.json").write_text("{")
    report = inspect()
    assert_one_each(
        report["problems"],
        f"{UP}.weight_scale is missing",
        "model.norm.weight is missing",
        f"{DOWN}.weight_scale holds nan",
        "q_proj.weight_scale has shape [5, 1]",
        "k_proj.input_scale is stray",
        "lm_head.weight holds NaN or infinity",
        "generation_config.json is not valid JSON",
    )
    assert report["warnings"] == ["LlamaForCausalLM does not use tensor notes"]
    assert run("inspect", tmp_path).out.count("\nProblem: ") == 7


@pytest.mark.parametrize("scheme", [None, "int8", "nf4"])
def test_every_broken_shard_is_named(scheme, inspect, tmp_path):
    model = narrowbit.quantize(tiny_model(), scheme) if scheme else tiny_model()
    model.save_pretrained(tmp_path, max_shard_size="20kB")
    *shards, last = sorted(tmp_path.glob("*.safetensors"))
    shards[2].unlink()
    os.truncate(shards[3], 100)
    tensors = {name: tensor.clone() for name, tensor in load_file(last).items()}
    save_file(tensors | {"model.norm.weight": torch.ones(3)}, last)
    assert_one_each(
        inspect()["problems"],
        f"{shards[2].name} is missing",
        f"{shards[3].name} is truncated",
        "model.norm.weight has shape [3]",
    )


def test_damaged_float_checkpoint(inspect, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"][0, 0] = torch.nan
    assert_one_each(inspect()["warnings"], "lm_head.weight holds NaN")
    with edited_tensors(tmp_path) as tensors:
        del tensors["model.layers.0.block_sparse_moe.experts.2.w2.weight"]
    assert_one_each(inspect()["problems"], "experts")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": {"quant_method": "eetq"}}, "'eetq' is not supported"),
        ({"quantization_config": None}, "has no quantization_config"),
        ({"model_type": "unheard of"}, "unheard of"),
    ],
)
def test_broken_config(change, cause, inspect, tmp_path):
    with edited_json(saved(quantized(), tmp_path) / "config.json") as config:
        config.update(change)
    assert_one_each(inspect()["problems"], cause)


def test_no_weights_and_no_model(inspect, run, tmp_path):
    assert "has no config.json" in run("inspect", tmp_path).refusal()
    tiny_model().config.save_pretrained(tmp_path)
    assert_one_each(inspect()["problems"], "has no model.safetensors")
