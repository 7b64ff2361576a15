"""The figures, against published values and independent references."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gating import figures_of, gate_case

DATA = os.environ.get("NARROWBIT_TEST_DATA")


def figures(*pair, **options):
    return figures_of(gate_case(*pair, **options))


@pytest.mark.hub
@pytest.mark.skipif(not DATA, reason="NARROWBIT_TEST_DATA names no folder that holds lpips/")
@pytest.mark.parametrize(
    ("backbone", "published"), [("alex", (0.721854, 0.137506)), ("vgg", (0.569, 0.422))]
)
def test_lpips_gives_the_published_values(trained_weights, backbone, published, device):
    options = {"backbone": backbone, "backbone_weights": trained_weights, "device": device}
    reference, *others = (Path(DATA, "lpips", f"ex_{name}.png") for name in ("ref", "p0", "p1"))
    found = [figures(reference, one, full_resolution=True, **options)["lpips"] for one in others]
    assert found == pytest.approx(published, abs=1e-3)


def test_pictures_are_resized_by_pillow_and_clips_are_not(picture, clip):
    pair = picture(0, 300, 420), picture(1, 300, 420)
    small = [Image.fromarray(one).resize((256, 256), Image.Resampling.BILINEAR) for one in pair]
    default, full = figures(*pair), figures(*pair, full_resolution=True)
    assert default["lpips"] == figures(*small, full_resolution=True)["lpips"] != full["lpips"]
    assert (default["psnr"], default["ssim"]) == (full["psnr"], full["ssim"])

    first, second = clip(0), clip(1)
    case = gate_case(first, second)
    frames = [
        figures(*two, full_resolution=True)["lpips"] for two in zip(first, second, strict=True)
    ]
    assert case.samples[0].frame_lpips == pytest.approx(frames)
    assert case.metrics[0].value == pytest.approx(np.mean(frames))
    assert (case.task, case.metrics[0].limit, case.settings["lpips_size"]) == ("video", 0.2, "full")


@pytest.mark.parametrize("contrast", [1, 0.05])
def test_psnr_and_ssim_match_scikit_image(picture, contrast, device):
    metrics = pytest.importorskip("skimage.metrics")
    first, second = (1 - contrast * picture(seed) / 255 for seed in (0, 1))
    found = figures(first, second, value_range=(0, 1), device=device)
    ssim = metrics.structural_similarity(
        first,
        second,
        data_range=1,
        channel_axis=2,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    assert found["ssim"] == pytest.approx(ssim, abs=2e-5)
    psnr = metrics.peak_signal_noise_ratio(first, second, data_range=1)
    assert found["psnr"] == pytest.approx(psnr, abs=1e-3)


def test_a_gpu_gives_the_figures_of_the_cpu(clip, cuda):
    with torch.autocast("cuda"):
        found = figures(clip(0), clip(1), device=cuda)
    assert found == pytest.approx(figures(clip(0), clip(1), device="cpu"), rel=1e-4)


def test_equal_pictures_pass_with_finite_figures(picture):
    case = gate_case(picture(), picture())
    assert case.passed
    assert [metric.value for metric in case.metrics] == pytest.approx([0, 100, 1], abs=1e-6)
    assert (case.task, case.metrics[0].limit, case.metrics[0].interval) == ("image", 0.15, None)


def test_the_limit_decides(picture):
    score = figures(picture(0), picture(1))["lpips"]
    assert gate_case(picture(0), picture(1), max_lpips=1.01 * score).passed
    assert not gate_case(picture(0), picture(1), max_lpips=0.99 * score).passed
    assert not gate_case(picture(0), picture(1), max_lpips=0).passed


def test_flicker_tells_an_unsteady_error_from_a_steady_one(clip):
    reference = 0.1 + 0.8 * clip() / 255
    signs = np.array([1, -1, 1, -1, 1]).reshape(-1, 1, 1, 1)
    steady = figures(reference, reference + 0.05, value_range=(0, 1))
    unsteady = figures(reference, reference + 0.05 * signs, value_range=(0, 1))
    assert steady["psnr"] == pytest.approx(unsteady["psnr"])
    assert (steady["flicker"], unsteady["flicker"]) == pytest.approx((0, 0.1), abs=1e-6)


def test_a_batch_has_a_mean_an_interval_and_a_worst(picture):
    reference = np.stack([picture()] * 40)
    candidate = np.stack([picture(seed + 1) for seed in range(40)])
    candidate[3] = picture()[::-1]
    case = gate_case(reference, candidate, task="image", full_resolution=True)
    for metric in case.metrics:
        values = [sample.scores[metric.key] for sample in case.samples]
        assert metric.value == pytest.approx(np.mean(values))
        assert metric.interval[0] < metric.value < metric.interval[1]
        assert metric.worst == values[3]
    ranked = sorted(case.samples, key=lambda sample: -sample.scores["lpips"])
    assert [sample.candidate is not None for sample in ranked] == [True] * 32 + [False] * 8


def test_a_clip_shows_its_worst_frame(clip):
    candidate = clip(1)
    candidate[3] = candidate[3, ::-1]
    (sample,) = gate_case(clip(), candidate).samples
    assert np.array_equal(sample.candidate, candidate[3])
    assert np.array_equal(sample.reference, clip()[3])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("role", ["reference", "candidate"])
def test_one_value_that_is_not_finite_fails(picture, role, value):
    pair = {"reference": picture() / 255, "candidate": picture() / 255}
    pair[role][5, 6, 1] = value
    case = gate_case(*pair.values(), value_range=(0, 1), max_lpips=10)
    assert not case.passed
    assert case.faults[0].startswith(f"the {role}'s output holds NaN")
    assert all(np.isnan(metric.value) for metric in case.metrics)


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (200, 30, 90)])
def test_blank_pictures_fail_even_against_each_other(colour):
    blank = np.full((40, 40, 3), colour, np.uint8)
    blank[0, 0] ^= 1
    case = gate_case(blank, blank)
    assert not case.passed
    assert [fault.partition(":")[0] for fault in case.faults] == [
        "the reference's output is blank",
        "the candidate's output is blank",
    ]


def test_a_blank_frame_fails_unless_the_reference_has_it_too(clip):
    gap = clip()
    gap[2] = 0
    assert gate_case(gap, gap).passed
    case = gate_case(clip(), gap, max_lpips=10)
    assert not case.passed
    assert "blank in 1 of 5 frames, first in frame 3" in case.faults[0]
