"""Each fault of a checkpoint is an error that names the file, and the tensor if there is one."""

import re

import pytest
import torch

import narrowbit
from checkpoint.support import UP, edited_json, edited_tensors, output, quantized, saved
from narrowbit._checkpoint import saving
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
        (lambda t: t[:, :8], "down_proj ha(s|ve) shape"),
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
        (lambda text: b"[" * 100_000, " is not valid JSON"),
        (lambda text: b"[]", " must hold a JSON object"),
        (lambda text: text.encode("utf-8-sig"), " starts with a byte-order mark"),
        (lambda text: text.encode("utf-16"), " is utf-16"),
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
