"""Made-up findings, since a report only draws what it is given."""

import dataclasses

import numpy as np
import pytest

from narrowbit._quality.reports import Report
from narrowbit._quality.results import Case, Cost, LayerError, Metric, Passage, Sample

GIB = 2**30


@pytest.fixture
def text_case():
    return Case(
        "smol_int8",
        "text",
        "org/smol",
        "smol-int8",
        metrics=(
            Metric("perplexity_ratio", "Perplexity ratio", 1.01234, (1.0051, 1.0198)),
            Metric("kl_mean", "KL mean", 0.0123, (0.0101, 0.0152), worst=1.75, limit=0.05),
            Metric("top1_agreement", "Top-1 agreement", 0.9412, (0.9305, 0.9533)),
        ),
        settings={"device": "cpu", "seed": 1729, "tokens": 8192},
        reference_cost=Cost(12.5, 4 * GIB, 2 * GIB, 655.4),
        candidate_cost=Cost(5.0, 3 * GIB, GIB, 1638.4),
        passages=(Passage("The capital of", (" France", " is", " Paris"), (0.001, 0.05, 1.75)),),
        layers=tuple(LayerError(f"layers.{i}.mlp", "int8", 0.01 * (i + 1)) for i in range(5)),
    )


@pytest.fixture
def image_case():
    pictures = np.random.default_rng(0).integers(0, 256, (4, 12, 16, 3), dtype=np.uint8)
    return Case(
        "fp8_flux",
        "image",
        "org/flux",
        "fp8",
        metrics=(
            Metric("lpips", "LPIPS", 0.2625, (0.125, 0.4), worst=0.4, limit=0.2),
            Metric("psnr", "PSNR (dB)", 24.5, (20.25, 28.75), worst=20.25),
        ),
        settings={"device": "cpu", "seeds": [42, 143], "backbone": "alexnet"},
        reference_cost=Cost(2.0, 32 * GIB, 22 * GIB),
        candidate_cost=Cost(2.5, 20 * GIB, 14 * GIB),
        samples=(
            Sample("a cup of coffee", 42, {"lpips": 0.125, "psnr": 28.75}, (), *pictures[:2]),
            Sample("a red fox", 143, {"lpips": 0.4, "psnr": 20.25}, (), *pictures[2:]),
        ),
    )


@pytest.fixture
def broken_case():
    settings = {"device": "cuda:99"}
    return Case("wan", "video", "org/wan", "fp8", settings=settings, error="no such folder")


@pytest.fixture
def suite(text_case, image_case, broken_case):
    """A pass, a failure and an error."""
    return Report([text_case, image_case, broken_case])


@pytest.fixture
def saved(tmp_path):
    def save(report, suffix):
        path = tmp_path / f"report{suffix}"
        report.save(path)
        return path.read_bytes().decode()

    return save


@pytest.fixture
def case_saying(image_case):
    """Builds a failed case that has the given text wherever a user's text can be."""

    def build(text):
        return dataclasses.replace(
            image_case,
            id=text,
            reference=text,
            candidate=text,
            settings={"negative_prompt": text, text: 1},
            samples=tuple(dataclasses.replace(sample, name=text) for sample in image_case.samples),
            passages=(Passage(text, (text,), (0.5,)),),
            layers=tuple(LayerError(text, "fp8", 0.1) for _ in range(30)),
            faults=(text,),
        )

    return build
