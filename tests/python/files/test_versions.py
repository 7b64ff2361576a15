"""Every release must open the files in samples/ whole. Never edit one: add the next version's."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import narrowbit
from checkpoint.support import edited_json, schemes
from files.readers import READERS, SAMPLES, sample
from narrowbit._attention.saved import saved_choice
from narrowbit._quality.suite import SuiteCase
from narrowbit._tune.identity import identity_of
from plans.support import plan_of
from tiny_models import tiny_model

NEWER = "is 2, but this narrowbit reads only 1; upgrade narrowbit"


def test_plan_1():
    rules = {"model.layers.0.mlp.down_proj": "float", "self_attn": "int8"}
    rules |= {"layers.[1-9].mlp": "fp8", "*": "int4"}
    record = {"source": "Bücher.txt", "sha256": "0123456789abcdef" * 4}
    attention = {"layers.0": "float", "self_attn": "int8"}
    expected = plan_of(rules, attention, skip=["o_proj"], calibration=record)
    assert narrowbit.Plan.load(SAMPLES / "plan-1.json").to_dict() == expected


def test_calibration_1():
    assert READERS["calls"].read(SAMPLES / "calibration-1.jsonl") == [
        {"prompt": "a café at dusk", "width": 64, "height": 32, "guidance_scale": 3.5},
        {"prompt": "a red fox", "negative_prompt": None, "sigmas": [1.0, 0.5]},
    ]


def test_suite_1():
    text = {"task": "text", "scheme": "int8", "calibration": "self", "skip": ["down_proj"]}
    text |= {"attention": "int8", "optimize": False, "dtype": torch.bfloat16, "max_tokens": 4096}
    text |= {"text": SAMPLES / "book.txt", "window": 256, "max_kl": 0.05, "max_ppl_ratio": 1.02}
    clip = {"task": "video", "scheme": "fp8", "calibration": SAMPLES / "calls.jsonl", "steps": 20}
    clip |= {"include": ["text_encoder"], "prompts": ["a café at dusk", "a red fox"], "frames": 17}
    clip |= {"seeds": [1, 2], "size": (832, 480), "options": {"guidance_scale": 3.5}}
    clip |= {"max_lpips": 0.3, "backbone": "vgg", "backbone_weights": "org/vgg"}
    clip |= dict.fromkeys(("offload", "noise_floor", "full_resolution"), True)
    saved = {"prompt_file": SAMPLES / "prompts.txt", "size": (512, 256), "limit": 0.25}
    arrays = {"value_range": (-1, 1), "limit": 0.25}
    cases = [
        ("text", "org/model", None, text),
        ("clip", "org/pipeline", None, clip),
        ("saved pipeline", "org/pipeline", str(SAMPLES / "pipeline-fp8"), saved),
        ("arrays", str(SAMPLES / "before.npy"), str(SAMPLES / "after.npy"), arrays),
    ]
    assert READERS["suite"].read(SAMPLES / "suite-1.toml") == [
        SuiteCase(*names, {"device": "cpu", **options}) for *names, options in cases
    ]


@pytest.mark.parametrize("kind", ["plan", "suite", "calls"])
def test_a_newer_version_is_named_before_its_new_keys(kind, tmp_path):
    text = READERS[kind].text.replace('"version": 1', '"new": 0, "version": 2')
    text = text.replace("version = 1", "new = 0\nversion = 2")
    with pytest.raises(ValueError, match=f"{READERS[kind].name}.*version`? {NEWER}"):
        READERS[kind].result(tmp_path, text.encode())


@pytest.fixture
def decoded(tmp_path):
    """Writes a checkpoint for the sample config, and gives the weights that its codes stand for."""
    state, weights = tiny_model("gpt2").state_dict(), {}
    for path in ("transformer.h.0.mlp.c_fc", "transformer.h.1.mlp.c_fc"):
        codes, scales = torch.randint(-127, 128, (256, 64), dtype=torch.int8), torch.rand(256, 1)
        state |= {f"{path}.weight": codes, f"{path}.weight_scale": scales}
        weights[path] = codes * scales
    del state["lm_head.weight"]
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(sample("config-1.json"))
    return weights


def test_config_1(decoded, tmp_path):
    model = narrowbit.load(tmp_path)
    assert {path: own.name for path, own in schemes(model).items()} == dict.fromkeys(
        decoded, "int8"
    )
    for path, weight in decoded.items():
        assert torch.equal(model.get_submodule(path).dequantize(), weight)
    assert saved_choice(model) == {"transformer.h.1.attn": "int8"}
    narrowbit.save(model, tmp_path / "again")
    written = json.loads((tmp_path / "again/config.json").read_text())
    assert json.loads(sample("config-1.json")).items() <= written.items()


@pytest.mark.parametrize("key", ["narrowbit_format_version", "version"])
@pytest.mark.usefixtures("decoded")
def test_a_newer_checkpoint(key, tmp_path):
    text = sample("config-1.json").replace(f'"{key}": 1', f'"{key}": 2')
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json: .*{key} {NEWER}"):
        narrowbit.load(tmp_path)


def test_a_newer_diffusion_model(tmp_path):
    pytest.importorskip("diffusers", reason="needs the diffusion extra")
    from tiny_pipelines import tiny_pipeline

    model = narrowbit.quantize(tiny_pipeline("flux").transformer, "int8", attention="int8")
    narrowbit.save(model, tmp_path)
    with edited_json(tmp_path / "config.json") as config:
        config["narrowbit_format_version"] += 1
    with pytest.raises(ValueError, match=rf"config\.json: narrowbit_format_version {NEWER}"):
        narrowbit.load(tmp_path)


def test_a_search_does_not_resume_from_another_release(monkeypatch):
    model = tiny_model()
    subject = SimpleNamespace(whole=model, model=model, skip=None, identity=tuple)
    first = identity_of(subject)
    assert identity_of(subject) == first
    monkeypatch.setattr(narrowbit, "__version__", "99.0")
    assert identity_of(subject) != first
