"""`narrowbit tune` on diffusion pipelines with random weights."""

import json

import pytest

import narrowbit
from lpips_backbones import random_backbone
from narrowbit._cli import main
from narrowbit._tune import pipelines
from narrowbit._tune.identity import identity_of
from narrowbit._tune.request import Request

pytest.importorskip("diffusers")
from PIL import Image

from tiny_pipelines import call_options, tiny_pipeline

SMALL = ("height", "width", "num_inference_steps", "num_frames")


@pytest.fixture(autouse=True)
def _backbone(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NARROWBIT_LPIPS_WEIGHTS", random_backbone(tmp_path_factory.mktemp("net")))


def rendering(family):
    options = call_options(family)
    rest = {key: value for key, value in options.items() if key not in SMALL}
    return {"size": (32, 32), "steps": 2, "frames": options.get("num_frames"), "options": rest}


def test_the_command_meets_a_limit_and_its_plan_replays(tmp_path, capsys):
    source, tuned, replay = (str(tmp_path / name) for name in ("flux", "tuned", "replay"))
    tiny_pipeline("flux").save_pretrained(source)
    options = rendering("flux")
    uniform = narrowbit.gate(source, scheme="int4", dtype="fp32", prompts="a fox", **options)
    limit = uniform["lpips"] / 2
    flags = [f"--option={key}={json.dumps(value)}" for key, value in options["options"].items()]
    flags += ["--size=32x32", "--steps=2", "--prompt=a fox", f"--max-lpips={limit}", "--json"]
    capsys.readouterr()
    assert main(["tune", source, "-o", tuned, *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert 0 < report["lpips"] <= limit
    tuning = report["cases"][0]["tuning"]
    assert tuning["shares"]["int4"] > 0
    measured = {(part["kind"], part["modules"][0]) for part in tuning["sensitivities"]}
    assert ("attention", "transformer.transformer_blocks.0.attn") in measured
    assert ("layers", "transformer.transformer_blocks.0.norm1.linear") in measured
    again = narrowbit.gate(source, tuned, dtype="fp32", prompts="a fox", **options)
    assert again["lpips"] == pytest.approx(report["lpips"], rel=1e-3)

    assert main(["quantize", source, "--plan", tuned, "-o", replay]) == 0
    files = [
        next((tmp_path / one / "transformer").glob("*.safetensors")) for one in (tuned, replay)
    ]
    assert files[0].read_bytes() == files[1].read_bytes()
    for name in ("narrowbit-plan.json", "narrowbit-calibration.jsonl"):
        assert (tmp_path / replay / name).read_bytes() == (tmp_path / tuned / name).read_bytes()


@pytest.mark.parametrize("family", ["z-image", "qwen-image", "wan-2.2"])
def test_other_families_fit_a_budget(family, device):
    pipeline = tiny_pipeline(family).to(device)

    def size():
        models = [one for one in pipeline.components.values() if hasattr(one, "parameters")]
        return sum(own.nbytes for one in models for own in (*one.parameters(), *one.buffers()))

    budget = size() - sum(own.nbytes for own in pipeline.transformer.parameters()) // 2
    plan = narrowbit.tune(
        pipeline, max_size=budget, calibration=["a cat"], prompts="a fox", **rendering(family)
    )
    assert size() > budget
    parts = plan.report.cases[0].tuning.sensitivities
    denoisers = {name for name in pipeline.components if name.startswith("transformer")}
    assert {part.modules[0].partition(".")[0] for part in parts if part.harms} == denoisers
    narrowbit.quantize(pipeline, plan)
    assert size() == plan.report["weight_bytes"] <= budget


def test_saved_work_is_found_by_another_process_but_only_for_the_same_data():
    pipeline = tiny_pipeline("flux")

    def identity(picture):
        options = {"ip_adapter_image": picture}
        request = Request.checked("pipelines", {"max_lpips": 1, "options": options}, str)
        return identity_of(pipelines.PipelineSubject(pipeline, request, lambda *_: None))

    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    first = identity(red)
    # diffusers takes these orders from sets of strings, which differ from process to process.
    for part in (pipeline.transformer, pipeline.scheduler):
        config = dict(reversed(part.config.items()))
        config["_use_default_values"] = config["_use_default_values"][::-1]
        part._internal_dict = type(part.config)(config)
    assert identity(red.copy()) == first != identity(blue)
    pipeline.scheduler.register_to_config(shift=7.0)
    assert identity(red) != first


def test_the_gate_scores_what_the_search_never_saw(monkeypatch):
    pipeline, calls = tiny_pipeline("flux"), {"before": set(), "gate": set()}
    gate, call, stage = pipelines.PipelineSubject.gate, type(pipeline).__call__, ["before"]

    def watched(self, **options):
        calls[stage[-1]].add((options["prompt"], options["generator"].initial_seed()))
        return call(self, **options)

    watched.__wrapped__ = call
    monkeypatch.setattr(type(pipeline), "__call__", watched)
    monkeypatch.setattr(
        pipelines.PipelineSubject, "gate", lambda *given: stage.append("gate") or gate(*given)
    )
    narrowbit.tune(
        pipeline, max_lpips=1, prompts="a fox", calibration=["a cat"], **rendering("flux")
    )
    assert calls["gate"] == {("a fox", 42)}
    assert {prompt for prompt, _ in calls["before"]} == {"a cat"}
    assert len(calls["before"]) == 1 + 4
    with pytest.raises(ValueError, match="seed 0 is calibration's"):
        narrowbit.tune(pipeline, max_lpips=1, prompts="a", calibration=["a"], seeds=0)
    with pytest.raises(ValueError, match="both calibration's and the gate's"):
        narrowbit.tune(pipeline, max_lpips=1, prompts="a", calibration=["b", "a"])
    with pytest.raises(ValueError, match="is for language models"):
        narrowbit.tune(pipeline, max_kl=1)
