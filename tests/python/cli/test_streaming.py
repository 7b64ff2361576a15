"""Without calibration, `narrowbit quantize` gives what a model in memory would, in far less."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import narrowbit
from checkpoint.support import UP, contents, edited_json, edited_tensors, output
from checkpoint.test_output_folder import files_limited_to
from tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:vLLM will refuse")


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def quantize(run, source, tmp_path):
    def quantize(scheme, *options):
        options = ("--scheme", scheme, "--calibration", "none", "--json", *options)
        return run("quantize", source, "-o", tmp_path / "out", *options)

    return quantize


@pytest.fixture
def assert_as_in_memory(quantize, source, tmp_path):
    def check(scheme, format=None, device="cpu", streamed=True, skip=None, attention=None):
        given = {"--format": format, "--device": device, "--skip": skip, "--attention": attention}
        outcome = quantize(scheme, *(word for pair in given.items() if pair[1] for word in pair))
        assert outcome.status == 0, outcome.err
        assert json.loads(outcome.out)["streamed"] == streamed
        model = narrowbit.load(source, device_map=device)
        narrowbit.quantize(model, scheme, skip=skip and [skip], attention=attention)
        narrowbit.save(model, tmp_path / "in memory", format=format)
        assert held(tmp_path / "out") == held(tmp_path / "in memory")
        return outcome

    return check


def held(folder):
    """What a checkpoint holds, however it is cut into shards."""
    tensors = {
        name: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }
    return tensors | {file.name: file.read_text() for file in folder.glob("*config.json")}


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        *((scheme, None) for scheme in ("int8", "fp8-block", "fp8-weight", "int4", "nf4", "fp4")),
        ("int8-weight", None),
        *((scheme, "quark") for scheme in ("int8", "fp8", "int4")),
    ],
)
def test_formats(scheme, format, device, assert_as_in_memory, source, tmp_path):
    model = tiny_model("qwen2", dtype=torch.bfloat16)
    model.generation_config.temperature, model.generation_config.do_sample = 5.0, True
    model.save_pretrained(source, max_shard_size="60kB")
    assert_as_in_memory(scheme, format, device)
    assert len([*(tmp_path / "out").glob("model-*-of-*.safetensors")]) > 2
    results = [output(narrowbit.load(tmp_path / name)) for name in ("out", "in memory")]
    assert torch.equal(*results)


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "t5", "bert", "mamba", "vit"])
def test_architectures(architecture, scheme, assert_as_in_memory, source):
    """Between them: Conv1D, tied and renamed tensors, and layers that stay fp32 in fp16."""
    if architecture == "vit":
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.ViTConfig(**sizes, num_hidden_layers=1, image_size=16, patch_size=8)
        model = transformers.ViTForImageClassification(config)
    else:
        model = tiny_model(architecture)
    model.save_pretrained(source)
    with edited_json(source / "config.json") as config:
        config["dtype"] = "float16"  # so that each tensor is cast first
    assert_as_in_memory(scheme)


@pytest.mark.parametrize("head", ["absent", "duplicate", "different", "alone"])
def test_tied_embeddings(head, assert_as_in_memory, source, tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(source)
    with edited_tensors(source) as tensors:
        if head != "absent":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + (head == "different")
        if head == "alone":
            del tensors["model.embed_tokens.weight"]
    assert_as_in_memory("int8")
    assert ("lm_head.weight" in held(tmp_path / "out")) == (head == "different")


def test_names_without_the_prefix_and_unused_tensors(assert_as_in_memory, source):
    tiny_model("gpt2").save_pretrained(source)
    with edited_tensors(source) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["notes"] = torch.ones(3)
    assert assert_as_in_memory("int4").err.count("does not use tensor notes") == 1


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_source_without_a_dtype_or_a_generation_config(architecture, assert_as_in_memory, source):
    tiny_model(architecture, dtype=torch.bfloat16).save_pretrained(source, max_shard_size="60kB")
    (source / "generation_config.json").unlink()
    with edited_json(source / "config.json") as config:
        del config["dtype"]
        config["no_repeat_ngram_size"] = 3  # where older checkpoints keep such settings
    assert_as_in_memory("int8")


def test_options(assert_as_in_memory, source):
    tiny_model().save_pretrained(source)
    assert_as_in_memory("fp8", skip="down_proj", attention="int8")


@pytest.mark.parametrize(
    ("architecture", "scheme", "format"),
    [
        ("mixtral", "int8", None),
        ("mixtral", "fp8", "quark"),
        ("qwen3_moe", "fp8-block", None),
        ("qwen3_moe", "int4", None),
        ("qwen3_moe", "nf4", None),
        ("mixtral", "int8-weight", None),
        ("gpt_oss", "int8", None),  # whose experts stay float
    ],
)
def test_experts(architecture, scheme, format, assert_as_in_memory, source):
    tiny_model(architecture, dtype=torch.bfloat16).save_pretrained(source, max_shard_size="100kB")
    assert_as_in_memory(scheme, format)


@pytest.mark.parametrize(
    ("is_fused", "cause"),
    [(True, "the experts of model.layers.0.mlp.experts"), (False, "transformers stacks or splits")],
)
def test_route_through_memory(is_fused, cause, assert_as_in_memory, source):
    tiny_model("mixtral").save_pretrained(source, save_original_format=not is_fused)
    with edited_tensors(source) as tensors:
        tensors["notes"] = torch.ones(3)
    errors = assert_as_in_memory("int8", streamed=False, skip=None if is_fused else "experts").err
    assert f"cannot be streamed: {cause}" in errors
    assert errors.count("does not use tensor notes") == 1


@pytest.mark.parametrize("damage", ["truncated", "missing", "NaN", "absent", "misshapen"])
def test_damaged_source(damage, quantize, source, tmp_path):
    tiny_model().save_pretrained(source, max_shard_size="100kB")
    index = json.loads((source / "model.safetensors.index.json").read_text())
    shard = source / index["weight_map"][name := f"{UP}.weight"]
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    weight = tensors.pop(name)
    if damage == "truncated":
        os.truncate(shard, shard.stat().st_size - 1)
    elif damage == "missing":
        shard.unlink()
    else:
        changed = {"NaN": {name: weight * torch.nan}, "misshapen": {name: weight[1:]}}
        save_file(tensors | changed.get(damage, {}), shard)
    outcome = quantize("int8")
    assert (outcome.status, outcome.out) == (2, "")
    error = outcome.err.splitlines()[-1]
    assert damage in ("absent", "misshapen") or shard.name in error
    assert damage in ("truncated", "missing") or name in error
    assert os.listdir(tmp_path) == ["source"]


def test_full_disk(quantize, source, tmp_path):
    tiny_model(vocab_size=2048).model.save_pretrained(source, max_shard_size="100kB")
    before = contents(tmp_path)
    with files_limited_to(200_000):
        outcome = quantize("int8")
    assert outcome.status == 2
    assert f"could not write {tmp_path / 'out'}" in outcome.err
    assert os.strerror(errno.EFBIG) in outcome.err
    assert os.listdir(tmp_path) == ["source"]
    assert contents(tmp_path) == before


@pytest.mark.skipif(
    not os.path.exists("/proc/self/clear_refs"), reason="needs Linux's memory counts"
)
def test_memory_and_then_a_kill(quantize, source, tmp_path):
    """One process does both, as starting it takes longer than the rest."""
    shard_bytes = 20_000_000
    for name, layers in (("source", 2), ("ten times larger", 20)):
        sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": layers}
        with torch.device("meta"):
            model = tiny_model(**sizes, head_dim=128, dtype=torch.bfloat16)
        model.to_empty(device="cpu").requires_grad_(False)
        for parameter in model.parameters():
            parameter.copy_(torch.randn(parameter.shape[-1]))
        model.save_pretrained(tmp_path / name, max_shard_size=shard_bytes)
    before = contents(source)
    command = [sys.executable, "-m", "cli.measured_conversion", tmp_path]
    child = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert child.returncode == -signal.SIGKILL, child.stderr
    peak, larger_peak = json.loads((tmp_path / "peaks.json").read_text())
    assert 0 < peak < 2 * shard_bytes
    assert 0 < larger_peak < min(2 * shard_bytes, peak + shard_bytes / 2)

    [left] = tmp_path.glob("out*")
    assert left.name.startswith("out.partial-")
    assert [*left.rglob("shard-*")]
    assert not [*left.rglob("config.json"), *left.rglob("*.safetensors")]
    assert contents(source) == before
    assert quantize("int8").status == 0
