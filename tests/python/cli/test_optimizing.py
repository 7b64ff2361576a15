"""The commands and the gate optimize by default."""

import json

import pytest
import torch

import narrowbit
from narrowbit._bench import llama, timing
from narrowbit._optimize import is_optimized
from optimize.llama_support import counting
from tiny_models import tiny_model

SHORT = {"max_tokens": 64, "window": 32}


def test_generate(run, models, device):
    command = "generate", models / "llama", "hello", "--max-new-tokens", 6, "--device", device
    with counting() as steps:
        plain = run(*command, "--no-optimize")
        assert not steps.called
        assert run(*command).out == plain.out
        assert steps.called


def test_gate_runs_the_candidate_fused(run, models):
    cases = []
    command = "gate", models / "llama", "--scheme", "int8", "--calibration", "none", "--json"
    for flags in ((), ("--no-optimize",)):
        with counting(method="__call__") as calls:
            outcome = run(*command, "--max-tokens", 64, "--window", 32, *flags)
        [case] = json.loads(outcome.out)["cases"]
        # Each of two layers has a probe, a warm-up and two windows, and none is the reference's.
        assert (case["settings"]["optimized"], calls.call_count) == (not flags, 0 if flags else 8)
        cases.append(case)
    assert cases[0]["layers"] == cases[1]["layers"] != []


def test_gate_optimizes_a_float_candidate_only_on_request(models):
    for wish in (None, True):
        report = narrowbit.gate(models / "llama", models / "llama", **SHORT, optimize=wish)
        assert report.cases[0].settings["optimized"] == (report["kl_mean"] != 0) == bool(wish)


def test_gate_changes_no_object():
    reference, candidate = tiny_model(), narrowbit.quantize(tiny_model(), "int8")
    places = [weight.data_ptr() for weight in reference.parameters()]

    def ran_optimized(*models, **options):
        return narrowbit.gate(*models, **SHORT, **options).cases[0].settings["optimized"]

    assert ran_optimized(reference, scheme="nf4", skip=["self_attn"])
    assert not ran_optimized(reference, candidate)
    assert not is_optimized(reference)
    assert not is_optimized(candidate)
    assert places == [weight.data_ptr() for weight in reference.parameters()]
    with pytest.raises(ValueError, match="an object that is not optimized"):
        ran_optimized(reference, candidate, optimize=True)
    assert ran_optimized(reference, narrowbit.optimize(candidate))


def test_a_suite_says_which_cases_to_optimize(run, models, tmp_path):
    defaults = f"model = '{models / 'llama'}'\nscheme = 'nf4'\nmax_tokens = 32\nwindow = 32"
    cases = "[[case]]\nid = 'a'\n[[case]]\nid = 'b'\noptimize = false"
    (tmp_path / "suite.toml").write_text(f"[defaults]\n{defaults}\n{cases}", encoding="utf-8")
    found = json.loads(run("gate", tmp_path / "suite.toml", "--json").out)["cases"]
    assert [case["settings"]["optimized"] for case in found] == [True, False]


def test_pipelines(run, tmp_path):
    pytest.importorskip("diffusers", reason="needs narrowbit[diffusion]")
    pytest.importorskip("torchmetrics", reason="needs narrowbit[diffusion]")
    from lpips_backbones import random_backbone
    from narrowbit._optimize.projection import Projection
    from tiny_pipelines import tiny_pipeline

    pipeline = tiny_pipeline("flux")
    pipeline.save_pretrained(tmp_path / "flux")
    command = "generate", tmp_path / "flux", "a cup", "-o", tmp_path / "cup.png", "--size", "32x32"
    for flags in ((), ("--no-optimize",)):
        with counting(Projection, "__call__") as products:
            outcome = run(*command, "--steps", 1, "--option", "max_sequence_length=32", *flags)
        assert (outcome.status, products.called) == (0, not flags)

    random_backbone(tmp_path / "backbone")
    places = [weight.data_ptr() for weight in pipeline.transformer.parameters()]
    options = {"prompts": "a cup", "size": (32, 32), "steps": 1, "skip": ["attn"]}
    options |= {"options": {"max_sequence_length": 32}, "backbone_weights": tmp_path / "backbone"}
    [case] = narrowbit.gate(pipeline, scheme="int8", **options).cases
    assert case.settings["optimized"]
    assert case.layers
    assert not is_optimized(pipeline)
    assert places == [weight.data_ptr() for weight in pipeline.transformer.parameters()]


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("--compiled no --scheme int8 nf4", ["eager", "int8", "nf4"]),
        ("--compiled only", ["eager", "static cache"]),
        ("--scheme int8", ["eager", "static cache", "int8"]),
    ],
)
def test_bench_llama(run, flags, rows, device, monkeypatch):
    if device == "cuda" and "static cache" in rows:
        pytest.skip("compiling takes a minute")
    monkeypatch.setattr(timing, "_SECONDS", 0)
    monkeypatch.setattr(llama, "_DECODE_SECONDS", 0)
    monkeypatch.setattr(llama, "_SETTLING_SECONDS", 0)
    for size in ("SMALL", "LLAMA_3_1_8B"):
        monkeypatch.setattr(llama, size, llama.Size("tiny", llama.SMALL.config, 32, 4, 8))
    with counting() as steps:
        outcome = run("bench", "llama", *flags.split(), "--device", device, "--json")
    [table] = json.loads(outcome.out)["tables"]
    assert all(name in row["model"] for name, row in zip(rows, table["rows"], strict=True))
    assert steps.called == ("int8" in rows)
    first, last = table["rows"][0], table["rows"][-1]
    rate = "tokens/s at batch 16"
    floats = [row[rate] for row in table["rows"] if "optimized" not in row["model"]]
    assert last["batch 16, x faster"] == last[rate] / max(one for one in floats if one != "-")
    assert ("peak GB" in first) == (torch.device(device).type == "cuda")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("llama --compiled maybe", "needs to be yes, no or only"),
        ("llama --compiled only --scheme int8", "times no scheme"),
        ("llama --scheme int8-static", "calibrates nothing"),
        ("linear --compiled no", "--compiled is for"),
    ],
)
def test_bench_llama_refuses(run, arguments, cause):
    assert cause in run("bench", *arguments.split()).refusal()
