"""The way from `narrowbit gate` and `narrowbit.gate` to the gates for pictures and clips."""

import json

import numpy as np
import pytest

pytest.importorskip("diffusers", reason="needs narrowbit[diffusion]")
pytest.importorskip("torchmetrics", reason="needs narrowbit[diffusion]")

from PIL import Image

import narrowbit
from lpips_backbones import random_backbone
from plans.support import plan_of
from tiny_pipelines import call_options, tiny_pipeline


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("visual")
    random_backbone(root / "backbone")
    for family in ("flux", "wan"):
        tiny_pipeline(family).save_pretrained(root / family)
    noise = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise[0]).save(root / "a.png")
    Image.fromarray(noise[1]).save(root / "b.png")
    Image.fromarray(noise[1, :48]).save(root / "short.png")
    return root


def test_two_pictures(run, folder, monkeypatch):
    monkeypatch.chdir(folder)
    options = "--backbone-weights", "backbone", "--max-lpips", "0"
    assert run("gate", "a.png", "a.png", *options).status == 0
    assert run("gate", "a.png", "b.png", *options).status == 1
    assert "64x48" in run("gate", "a.png", "short.png", *options).refusal()
    assert "--steps is for pipelines" in run("gate", "a.png", "b.png", "--steps", "2").refusal()
    assert "--scheme is for" in run("gate", "a.png", "--scheme", "fp8").refusal()
    assert "not pipelines with images" in run("gate", "flux", "a.png").refusal()
    assert "give the whole pipeline" in run("gate", "flux/transformer", "flux").refusal()


def test_arrays_need_their_range(run, folder):
    first, second = np.random.default_rng(0).random((2, 64, 64, 3))
    with pytest.raises(ValueError, match="range"):
        narrowbit.gate(first, second, backbone_weights=folder / "backbone")
    report = narrowbit.gate(first, second, backbone_weights=folder / "backbone", value_range=(0, 1))
    assert isinstance(report, narrowbit.Report)
    assert report["lpips"] > 0

    np.save(folder / "first.npy", 2 * first - 1)
    np.save(folder / "second.npy", 2 * second - 1)
    files = folder / "first.npy", folder / "second.npy"
    arguments = "gate", *files, "--backbone-weights", folder / "backbone", "--json"
    assert "range" in run(*arguments).refusal()
    assert "range" in run(*arguments, "--value-range", 0, 1).refusal()
    found = json.loads(run(*arguments, "--value-range", -1, 1).out)
    assert found["lpips"] == pytest.approx(report["lpips"], rel=1e-3)


def test_a_pipeline_gets_every_option(run, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "prompts.txt").write_bytes(" a café \r\n\r\na dog\r\n".encode("utf-16"))
    arguments = (
        "flux --scheme fp8 --prompt cat --prompt-file prompts.txt --seed 3 --seed 4 --size 48x32 "
        "--steps 2 --option max_sequence_length=16 --option prompt_2=plain --dtype fp32 "
        "--backbone-weights backbone --max-lpips 5 --task image --json"
    )
    outcome = run("gate", *arguments.split())
    assert outcome.status == 0, outcome.err
    [case] = json.loads(outcome.out)["cases"]
    samples = [(sample["name"], sample["seed"]) for sample in case["samples"]]
    assert samples == [(name, seed) for name in ("cat", "a café", "a dog") for seed in (3, 4)]
    settings = case["settings"]
    assert (settings["size"], settings["steps"], settings["dtype"]) == ("48x32", 2, "float32")
    assert settings["options"] == ["max_sequence_length=16", "prompt_2='plain'"]
    assert case["metrics"]["lpips"]["limit"] == 5


@pytest.mark.parametrize("calibration", [[], ["--calibration", "none"]], ids=["recorded", "none"])
def test_a_plan_scores_what_quantize_writes(run, folder, tmp_path, calibration):
    (tmp_path / "calls.jsonl").write_text(json.dumps({"prompt": "a", **call_options("flux")}))
    plan = plan_of({"attn": "int8", "*": "int4"}, calibration={"source": "calls.jsonl"})
    narrowbit.Plan.from_dict(plan).save(tmp_path)
    choices = "--plan", tmp_path, *calibration, "--device=cpu"
    assert run("quantize", folder / "flux", *choices, "-o", tmp_path / "written").status == 0
    options = "--prompt=cat --size=32x32 --steps=1 --option=max_sequence_length=16 --dtype=fp32"
    gate = "gate", folder / "flux", *options.split(), "--backbone-weights", folder / "backbone"
    direct = json.loads(run(*gate, *choices, "--json").out)
    written = json.loads(run(*gate, tmp_path / "written", "--device=cpu", "--json").out)
    assert direct["lpips"] == written["lpips"] > 0


def test_a_pipeline_object(folder):
    options = {"max_sequence_length": call_options("flux")["max_sequence_length"]}
    report = narrowbit.gate(
        tiny_pipeline("flux"),
        scheme="int8",
        prompts="a cat",
        size=(32, 32),
        steps=1,
        options=options,
        backbone_weights=folder / "backbone",
    )
    assert 0 < report["lpips"] < 0.15


def test_a_suite_of_several_kinds(run, folder):
    (folder / "suite.toml").write_text("""
        [defaults]
        backbone_weights = "backbone"

        [[case]]
        id = "clip"
        model = "wan"
        scheme = "fp8"
        task = "video"
        prompts = ["a cat"]
        size = [32, 32]
        steps = 2
        frames = 5
        limit = 3
        options = { negative_prompt = "blurred", max_sequence_length = 16 }

        [[case]]
        id = "files"
        model = "a.png"
        candidate = "a.png"
    """)
    outcome = run("gate", folder / "suite.toml", "--json")
    assert outcome.status == 0, outcome.err
    cases = json.loads(outcome.out)["cases"]
    found = [(case["id"], case["task"], case["metrics"]["lpips"]["limit"]) for case in cases]
    assert found == [("clip", "video", 3), ("files", "image", 0.15)]
