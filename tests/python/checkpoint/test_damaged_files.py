"""Each fault of a checkpoint is an error that names the file, and the tensor if there is one."""

import re

import pytest
import torch
import transformers

import narrowbit
from checkpoint.support import (
    UP,
    edited_json,
    edited_tensors,
    output,
    quantize_layers,
    quantized,
    saved,
)
from narrowbit._checkpoint import saving
from narrowbit._cli import main
from narrowbit._nn import SCHEMES
from tiny_models import tiny_model

NAN = float("nan")


def first_set_to(value):
    def change(tensor):
        flat = tensor.float().flatten()
        flat[0] = value
        return flat.reshape(tensor.shape).to(tensor.dtype)

    return change


@pytest.fixture
def folder(tmp_path):
    return saved(quantized(scheme="fp8-static"), tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (f"{UP}.weight_scale", None, "is missing"),
        (f"{UP}.input_scale", None, "is missing"),
        (f"{UP}.weight", None, "is missing"),
        ("model.norm.weight", None, "is missing"),
        ("lm_head.weight", None, "is missing"),
        (f"{UP}.weight_scale", lambda t: t[:1], "has shape [1, 1], but config.json needs [160, 1]"),
        (f"{UP}.weight", lambda t: t.T.contiguous(), "has shape [64, 160]"),
        ("model.norm.weight", lambda t: t[:1], "has shape [1]"),
        (f"{UP}.weight", lambda t: t.float(), "is F32, but config.json needs F8_E4M3"),
        (f"{UP}.weight", lambda t: t.view(torch.int8), "is I8"),
        (f"{UP}.weight_scale", lambda t: t.to(torch.uint8), "is U8"),
        ("lm_head.weight", lambda t: t.to(torch.float8_e4m3fn), "is F8_E4M3"),
        (f"{UP}.weight_scale", first_set_to(NAN), "holds nan"),
        (f"{UP}.weight_scale", first_set_to(float("inf")), "holds inf"),
        (f"{UP}.weight_scale", first_set_to(-1), "holds -1"),
        (f"{UP}.input_scale", first_set_to(0), "holds 0"),
        (f"{UP}.weight", first_set_to(NAN), "holds NaN"),
        (f"{UP}.weight", first_set_to(-NAN), "holds NaN"),
        ("model.norm.weight", first_set_to(NAN), "holds NaN"),
        ("lm_head.weight", first_set_to(float("-inf")), "holds NaN or infinity"),
    ],
)
def test_damaged_tensor(folder, name, change, cause):
    with edited_tensors(folder) as tensors:
        original = tensors.pop(name)
        if change:
            tensors[name] = change(original)
    with pytest.raises(ValueError, match=re.escape(f"model.safetensors: tensor {name} {cause}")):
        narrowbit.load(folder)


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.weight_scale",
        "model.layers.2.mlp.up_proj.weight_scale",
        "model.layers.0.self_attn.k_scale",
        f"{UP}.weight_zero_point",
        f"{UP}.bias",
    ],
)
def test_stray_tensor(folder, name):
    with edited_tensors(folder) as tensors:
        tensors[name] = torch.ones(1)
    with pytest.raises(ValueError, match=re.escape(f"model.safetensors: tensor {name} is stray")):
        narrowbit.load(folder)


def test_zero_points_of_zero_are_harmless(folder):
    expected = output(narrowbit.load(folder))
    with edited_tensors(folder) as tensors:
        tensors[f"{UP}.weight_zero_point"] = torch.zeros(160, 1, dtype=torch.float8_e4m3fn)
    assert torch.equal(output(narrowbit.load(folder)), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.to(torch.int8), "experts.0.w2.weight is I8, but config.json needs F16"),
        (lambda t: t[:, :8], "experts.0.w2.weight has shape"),
    ],
)
def test_damaged_experts(change, cause, tmp_path):
    with edited_tensors(saved(quantized("mixtral"), tmp_path)) as tensors:
        for name in tensors:
            if name.endswith("w2.weight"):
                tensors[name] = change(tensors[name]).contiguous()
    with pytest.raises(ValueError, match=cause):
        narrowbit.load(tmp_path)


@pytest.mark.parametrize(("size", "cause"), [(None, "is missing"), (3, "has shape")])
def test_damaged_float_checkpoint(size, cause, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        weight = tensors.pop(f"{UP}.weight")
        if size:
            tensors[f"{UP}.weight"] = weight[:size]
    with pytest.raises(ValueError, match=f"model.safetensors: tensor {UP}.weight {cause}"):
        narrowbit.load(tmp_path)


@pytest.fixture
def shard(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SHARD_SIZE", "60KB")
    return sorted(saved(quantized(), tmp_path).glob("*.safetensors"))[1]


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_truncated_shard(shard, length):
    shard.write_bytes(shard.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        narrowbit.load(shard.parent)


def test_lfs_pointer(shard):
    shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with pytest.raises(ValueError, match=f"{shard.name} is a Git LFS pointer"):
        narrowbit.load(shard.parent)


def test_missing_shard(shard):
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"shard {shard.name} is missing"):
        narrowbit.load(shard.parent)


@pytest.mark.parametrize("name", ["../model.safetensors", "pytorch_model.bin", 3])
def test_index_that_points_elsewhere(shard, name):
    with edited_json(shard.with_name("model.safetensors.index.json")) as index:
        index["weight_map"]["lm_head.weight"] = name
    with pytest.raises(ValueError, match=r"index\.json: tensor lm_head\.weight is in"):
        narrowbit.load(shard.parent)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:50].encode(), " is not valid JSON"),
        (lambda text: b"", " is not valid JSON"),
        (lambda text: b"[" * 100_000, " is nested too deeply"),
        (lambda text: b"[]", " must hold a JSON object"),
        (lambda text: text.encode("utf-8-sig"), " starts with a byte-order mark"),
        (lambda text: text.encode("utf-16"), " is UTF-16"),
        (lambda text: text.replace('"llama"', '"unheard-of"').encode(), ": .*unheard-of"),
        (lambda text: text.replace('size": 64', 'size": "64"').encode(), ": .*hidden_size"),
    ],
)
def test_broken_config(folder, change, cause):
    file = folder / "config.json"
    file.write_bytes(change(file.read_text()))
    with pytest.raises(ValueError, match=rf"config\.json{cause}"):
        narrowbit.load(folder)


def test_pickled_weights_are_not_read(tmp_path):
    model = tiny_model()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="reads only safetensors"):
        narrowbit.load(tmp_path)


def test_source_that_is_no_model(folder):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        narrowbit.load(folder / "absent")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        narrowbit.load(folder.parent)
    with pytest.raises(NotADirectoryError, match="give the model's folder"):
        narrowbit.load(folder / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="is not a folder, and the hub did not provide it"):
        narrowbit.load("nobody/nothing", local_files_only=True)


def test_remote_code_runs_only_when_asked(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    (folder / "custom.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Custom(LlamaForCausalLM): pass\n"
    )
    with edited_json(folder / "config.json") as config:
        config.update(architectures=["Custom"], auto_map={"AutoModelForCausalLM": "custom.Custom"})
    assert type(narrowbit.load(folder)).__name__ == "LlamaForCausalLM"
    assert type(narrowbit.load(folder, trust_remote_code=True)).__name__ == "Custom"


@pytest.mark.parametrize("scheme", ["int8", "fp8-block", "int4", "nf4"])
def test_a_file_whose_data_is_all_zeros(scheme, tmp_path):
    file = saved(quantized(scheme=scheme), tmp_path) / "model.safetensors"
    data = file.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    file.write_bytes(data[:header].ljust(len(data), b"\0"))
    with pytest.raises(ValueError, match=r"model\.safetensors: tensor model\.layers"):
        narrowbit.load(tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_of_zeros_is_no_damage(scheme, tmp_path):
    model = tiny_model()
    torch.nn.init.zeros_(model.get_submodule(UP).weight)
    saved(quantize_layers(model, scheme), tmp_path)
    assert torch.equal(output(narrowbit.load(tmp_path)), output(model))


def test_a_single_file_beside_shards(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="100kB")
    tiny_model().save_pretrained(tmp_path / "stale")
    (tmp_path / "stale" / "model.safetensors").rename(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="remove whichever is stale"):
        narrowbit.load(tmp_path)
    next(tmp_path.glob("model-*")).unlink()  # saving in one file leaves the index, and no shard
    narrowbit.load(tmp_path)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", {"hidden_act": "nope"}),
        ("config.json", {"num_key_value_heads": 0}),
        ("config.json", {"dtype": "float8_e4m3fn"}),
        ("generation_config.json", {"max_new_tokens": -3}),
        ("model.safetensors.index.json", {"metadata": None}),
    ],
)
def test_a_senseless_value_names_its_file(file, change, tmp_path, capsys):
    narrowbit.quantize(tiny_model(), "int8").save_pretrained(tmp_path, max_shard_size="100kB")
    with edited_json(tmp_path / file) as content:
        content.update(change)
    with pytest.raises(ValueError, match=f"/{file}"):
        narrowbit.load(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 2
    assert f"/{file}" in capsys.readouterr().err


def test_a_file_without_tensors(tmp_path):
    with edited_tensors(saved(quantized(), tmp_path)) as tensors:
        tensors.clear()
    with pytest.raises(ValueError, match="holds no tensor"):
        narrowbit.load(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 2


@pytest.mark.parametrize(
    ("auto_class", "architectures", "name"),
    [
        ("AutoModelForCausalLM", None, "lm_head.weight"),
        ("AutoModelForCausalLM", ["LLaMAForCausalLM"], "lm_head.weight"),
        ("AutoModel", ["LlamaForCausalLM"], "model.embed_tokens.weight"),
        ("AutoModelForSequenceClassification", ["LlamaForCausalLM"], "model.norm.weight"),
    ],
)
def test_only_a_new_head_may_be_missing(auto_class, architectures, name, tmp_path):
    with edited_json(saved(quantized(), tmp_path) / "config.json") as config:
        config["architectures"] = architectures
    with edited_tensors(tmp_path) as tensors:
        del tensors[name]
    narrowbit.register()
    try:
        with pytest.raises(ValueError, match=f"{name.removeprefix('model.')} is missing"):
            getattr(transformers, auto_class).from_pretrained(tmp_path)
    finally:
        narrowbit.unregister()


def test_a_new_head_stays_float_though_the_config_targets_its_class(tmp_path):
    saved(quantized(), tmp_path)
    narrowbit.register()
    try:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    finally:
        narrowbit.unregister()
    assert type(model.score) is torch.nn.Linear
    assert isinstance(model.get_submodule(UP), narrowbit.QuantizedLinear)


def test_what_would_not_load_is_not_saved(tmp_path):
    model = tiny_model()
    model.model.norm.weight.data[3] = torch.nan
    model.save_pretrained(tmp_path / "float")
    command = ["quantize", str(tmp_path / "float"), "--scheme", "nf4", "-o", str(tmp_path / "out")]
    assert main(command) == 2
    with pytest.raises(ValueError, match=r"model\.norm\.weight holds NaN"):
        narrowbit.save(narrowbit.quantize(model, "nf4"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
