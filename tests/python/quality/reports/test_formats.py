"""Each file is read back with somebody else's parser."""

import dataclasses
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from files.printed import assert_still_holds
from narrowbit._quality.reports import Report
from narrowbit._quality.results import Metric, Sample


def strict_json(report):
    return json.loads(report.to_json(), parse_constant=pytest.fail)


def test_one_case_has_its_figures_at_the_top(text_case):
    content = strict_json(Report([text_case]))
    assert {key: value for key, value in content.items() if not isinstance(value, dict | list)} == {
        "version": 1,
        "passed": True,
        "perplexity_ratio": 1.01234,
        "kl_mean": 0.0123,
        "top1_agreement": 0.9412,
    }
    (case,) = content["cases"]
    assert case["metrics"]["kl_mean"]["interval"] == [0.0101, 0.0152]
    assert (case["speed_up"], case["peak_memory_saving"], case["weight_saving"]) == (2.5, 0.25, 0.5)
    assert case["passages"][0]["tokens"] == [" France", " is", " Paris"]


def test_every_case_of_a_suite_has_the_same_keys(suite):
    content = strict_json(suite)
    assert list(content) == ["version", "passed", "versions", "devices", "cases"]
    assert len({tuple(case) for case in content["cases"]}) == 1
    assert [(case["passed"], case["error"]) for case in content["cases"]] == [
        (True, None),
        (False, None),
        (False, "no such folder"),
    ]


def test_the_manual_names_every_key(suite, tuned_case):
    def keys(value):
        if isinstance(value, dict):
            for key, item in value.items():
                yield key
                if key not in ("versions", "devices", "settings", "scores", "harms", "shares"):
                    yield from keys(list(item.values()) if key == "metrics" else item)
        elif isinstance(value, list):
            for item in value:
                yield from keys(item)

    manual = Path(__file__).parents[4] / "docs" / "gate.md"
    content = strict_json(Report([*suite.cases, tuned_case]))
    assert set(keys(content)) - set(re.findall(r"`(\w+)`", manual.read_text())) == set()


def test_json_holds_nan_infinity_and_numpy_scalars(image_case):
    metrics = (
        Metric("lpips", "LPIPS", math.nan, (-math.inf, math.inf), limit=0.15),
        Metric("ssim", "SSIM", np.float32(0.5), limit=np.float64(1)),
        Metric("passed", "A clash of names", 1.0),
    )
    samples = (Sample("a", np.int64(3), {"lpips": np.float32("nan")}),)
    content = strict_json(
        Report([dataclasses.replace(image_case, metrics=metrics, samples=samples)])
    )
    assert (content["lpips"], content["ssim"], content["passed"]) == ("NaN", 0.5, False)
    (case,) = content["cases"]
    assert list(map(float, case["metrics"]["lpips"]["interval"])) == [-math.inf, math.inf]
    assert case["metrics"]["ssim"]["passed"] is True
    assert (case["samples"][0]["seed"], case["samples"][0]["scores"]) == (3, {"lpips": "NaN"})


def test_junit_tells_failures_from_errors(suite, saved):
    junitparser = pytest.importorskip("junitparser")
    (tests,) = junitparser.JUnitXml.fromstring(saved(suite, ".xml").encode())
    assert (tests.tests, tests.failures, tests.errors, tests.skipped) == (3, 1, 1, 0)
    assert [
        (test.name, test.time, [(type(result), result.message) for result in test.result])
        for test in tests
    ] == [
        ("smol_int8", 17.5, []),
        ("fp8_flux", 4.5, [(junitparser.Failure, "LPIPS is 0.2625, above the limit of 0.2")]),
        ("wan", 0, [(junitparser.Error, "no such folder")]),
    ]


def test_markdown_has_real_tables(suite, saved, from_markdown):
    document = from_markdown(saved(suite, ".md"))
    rows = [[cell.text for cell in row.children] for row in document.all("tr")]
    assert document.all("h2")[0].text == "Quality gate: FAIL"
    assert ["fp8_flux", "LPIPS", "0.2625", "0.2", "38%", "FAIL"] in rows
    assert ["Peak memory", "32.0 GB", "20.0 GB", "38% less"] in rows
    assert ["a red fox", "143", "0.4000", "20.25"] in rows


def test_a_large_run_fits_in_a_pull_request(image_case, saved):
    samples = tuple(Sample("word " * 1000, seed, {"lpips": 0.1}) for seed in range(1000))
    case = dataclasses.replace(image_case, samples=samples)
    assert len(saved(Report([case] * 10), ".md")) < 65536


@pytest.mark.parametrize("suffix", [None, ".md", ".json", ".xml", ".html"])
def test_every_format_records_how_to_repeat_the_run(image_case, saved, device, suffix):
    settings = {**image_case.settings, "device": device}
    report = Report([dataclasses.replace(image_case, settings=settings, samples=())])
    text = " ".join((saved(report, suffix) if suffix else str(report)).split())
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        name = strict_json(report)["devices"]["cpu"]
        assert name not in ("", "cpu")
    versions = (torch.__version__.partition("+")[0], transformers.__version__)
    for fact in (" ".join(name.split()), *versions, "alexnet", "42, 143"):
        assert fact in text


def test_diffusers_is_recorded_only_for_pictures(text_case, image_case):
    diffusers = pytest.importorskip("diffusers")
    assert strict_json(Report([image_case]))["versions"]["diffusers"] == diffusers.__version__
    assert "diffusers" not in strict_json(Report([text_case]))["versions"]


def test_version_1_keeps_all_that_its_sample_holds(tuned_case, image_case, broken_case):
    varying = ("versions", "devices", "label", "reasons")
    for name, cases in (("gate-1", [tuned_case]), ("gate-suite-1", [image_case, broken_case])):
        assert_still_holds(strict_json(Report(cases)), f"{name}.json", varying=varying)
