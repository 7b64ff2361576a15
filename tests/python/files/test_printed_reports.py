"""What `--json` prints keeps all that the samples hold. Never edit one: add the next version's."""

import json

import pytest

from files.printed import assert_still_holds
from narrowbit import Plan
from narrowbit._bench import timing
from narrowbit._cli import main
from plans.support import plan_of
from tiny_models import tiny_model

OF_THE_MACHINE = ("output", "source_bytes", "saved_bytes", "stored_bytes", "kernels")
OF_THE_HEADERS = ("bits", "times_smaller")  # which count the files' bytes


@pytest.fixture
def printed(capsys):
    def printed(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json", "--device", "cpu"]) == 0
        return json.loads(capsys.readouterr().out)

    return printed


def test_quantize_1_and_inspect_1(printed, tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    Plan.from_dict(plan_of({"down_proj": "int8"})).save(tmp_path / "plan.json")
    report = printed("quantize", tmp_path, "--plan", tmp_path / "plan.json", "-o", tmp_path / "out")
    assert_still_holds(report, "quantize-1.json", varying=OF_THE_MACHINE)
    findings = printed("inspect", tmp_path / "out")
    assert_still_holds(findings, "inspect-1.json", varying=OF_THE_MACHINE + OF_THE_HEADERS)


def test_inspect_pipeline_1(printed, tmp_path):
    pytest.importorskip("diffusers", reason="needs the diffusion extra")
    from tiny_pipelines import tiny_pipeline

    tiny_pipeline("flux").save_pretrained(tmp_path)
    varying = (*OF_THE_MACHINE, *OF_THE_HEADERS, "layers")
    assert_still_holds(printed("inspect", tmp_path), "inspect-pipeline-1.json", varying=varying)


def test_bench_1(printed, monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 0)
    content = printed("bench", "linear", "-m", 1, "--shape", "64x64", "--scheme", "int8")
    assert_still_holds(content, "bench-1.json", varying=("machine", "title", "rows"))
