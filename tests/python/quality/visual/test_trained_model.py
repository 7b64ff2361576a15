"""A diffusion transformer, trained here on generated shapes, under ImageNet's AlexNet."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import narrowbit
from gating import gate_case
from narrowbit._cli import main
from narrowbit._diffusion import quantize_pipeline

pytest.importorskip("diffusers")
pytestmark = pytest.mark.hub

SCRIPT = Path(__file__).parents[4] / "scripts" / "train_shapes.py"
PROMPTS = ["red circle", "green square", "blue triangle", "yellow cross"]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    subprocess.run([sys.executable, SCRIPT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def fp8(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized") / "fp8"
    assert main(["quantize", str(shapes), "--scheme", "fp8", "-o", str(folder)]) == 0
    return folder


@pytest.fixture
def run_gate(shapes, trained_weights, capsys):
    def run(candidate):
        flags = ["--json", "--option=guidance_scale=1", "--backbone-weights", trained_weights]
        capsys.readouterr()
        status = main(
            ["gate", str(shapes), str(candidate), *flags, *(f"--prompt={p}" for p in PROMPTS)]
        )
        return status, json.loads(capsys.readouterr().out)

    return run


def test_it_draws_what_it_is_asked_for(shapes):
    script = runpy.run_path(str(SCRIPT))
    classes = script["CLASSES"]
    pictures = narrowbit.load(shapes)(
        [" ".join(words) for words in classes],
        generator=torch.Generator().manual_seed(0),
        guidance_scale=1,
        output_type="pt",
    ).images
    drawn = 2 * torch.nn.functional.avg_pool2d(pictures, 8) - 1
    labels = torch.arange(len(classes)).repeat(300)
    distances, nearest = torch.cdist(drawn.flatten(1), script["draw"](labels).flatten(1)).min(dim=1)
    assert np.mean(labels[nearest].numpy() == np.arange(len(classes))) > 0.9
    assert distances.mean() / drawn[0].numel() ** 0.5 < 0.25


def test_most_of_its_weights_are_quantized(shapes):
    report = quantize_pipeline(narrowbit.load(shapes), "fp8")
    assert report.quantized_weights >= 0.7 * report.total_weights


def test_it_passes_in_fp8(run_gate, fp8):
    status, report = run_gate(fp8)
    assert (status, report["passed"]) == (0, True)
    assert 0 < report["lpips"] < 0.075


def test_it_fails_with_damaged_scales(run_gate, fp8, tmp_path):
    damaged = shutil.copytree(fp8, tmp_path / "damaged")
    (file,) = (damaged / "transformer").glob("*.safetensors")
    tensors = load_file(file)
    scales = {name: 2 * tensor for name, tensor in tensors.items() if name.endswith("weight_scale")}
    save_file(tensors | scales, tmp_path / "changed", {"format": "pt"})
    (tmp_path / "changed").replace(file)
    status, report = run_gate(damaged)
    assert (status, report["passed"]) == (1, False)
    assert report["lpips"] > 0.15


def test_four_bits_lie_clearly_further_off_than_eight(shapes, trained_weights):
    options = {"prompts": PROMPTS, "seeds": [1, 2], "backbone_weights": trained_weights}
    options["options"] = {"guidance_scale": 1}
    eight, four = (gate_case(shapes, scheme=one, **options).metrics[0] for one in ("fp8", "nf4"))
    assert four.value > 2 * eight.value


def test_tuning_to_a_limit_between_four_and_eight_bits(shapes, trained_weights, tmp_path):
    options = {"prompts": PROMPTS, "backbone_weights": trained_weights}
    options["options"] = {"guidance_scale": 1}
    eight, four = (
        narrowbit.gate(shapes, scheme=scheme, dtype="fp32", **options)
        for scheme in ("int8", "int4")
    )
    limit = (eight["lpips"] * four["lpips"]) ** 0.5
    assert eight["lpips"] < limit < four["lpips"]
    others = ["blue circle", "yellow square", "red triangle", "green cross"]
    narrowbit.tune(shapes, tmp_path / "tuned", max_lpips=limit, calibration=others, **options)
    tuned = narrowbit.gate(shapes, tmp_path / "tuned", max_lpips=limit, dtype="fp32", **options)
    print(*(f"{one['lpips']:.4f}, {one.cases[0].candidate_cost}" for one in (eight, four, tuned)))
    assert tuned
    sizes = [one.cases[0].candidate_cost.weight_bytes for one in (tuned, eight)]
    assert sizes[0] < sizes[1]
