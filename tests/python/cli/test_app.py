"""The command as a process, and `doctor`."""

import subprocess
import sys

import pytest
import torch

from narrowbit import ops
from narrowbit._library import native


def run_without(module, *arguments):
    """Runs `python -m narrowbit` where importing `module` fails."""
    script = f"import runpy, sys; sys.modules[{module!r}] = None; runpy.run_module('narrowbit')"
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("arguments", [[], ["--help"], ["quantize", "--help"]])
def test_help_needs_no_torch(arguments):
    process = run_without("torch", *arguments)
    assert (process.returncode, process.stderr) == (0, "")
    assert "Quantize a model" in process.stdout


def test_missing_model_exits_2_with_one_line(tmp_path):
    process = run_without("compressed_tensors", "generate", str(tmp_path / "absent"), "hi")
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr == f"narrowbit: error: model folder '{tmp_path}/absent' does not exist\n"


def test_unknown_command(run):
    assert "quantise" in run("quantise").refusal()


def test_bench_takes_lists_and_refuses_like_the_rest(run):
    assert "fp64" in run("bench", "smoothquant", "-d", "bf16", "fp64").refusal()


def test_doctor(run):
    outcome = run("doctor")
    assert outcome.status == 0
    assert f"cpu           {native.cpu_info()['active_isa']}" in outcome.out
    for family in ("int8", "fp8", "nf4", "int4", "attention"):
        assert f"cpu check     {family} passed" in outcome.out


@pytest.mark.parametrize(
    ("operation", "dtype", "factor", "family"),
    [
        ("linear", torch.float32, 1.000001, "int8"),
        ("linear", torch.bfloat16, 1.1, "fp8"),
        ("linear_4bit", torch.bfloat16, 1.2, "nf4"),
        ("attention", torch.bfloat16, torch.nan, "attention"),
    ],
)
def test_doctor_notices_a_wrong_result(run, monkeypatch, operation, dtype, factor, family):
    sound = getattr(ops, operation)

    def damaged(*operands):
        return sound(*operands) * (factor if operands[0].dtype == dtype else 1)

    monkeypatch.setattr(ops, operation, damaged)
    outcome = run("doctor")
    assert outcome.status == 1
    assert f"{family} gives a wrong result on cpu" in outcome.out


@pytest.mark.parametrize(
    ("module", "fix"), [("narrowbit._native", "--force-reinstall"), ("torch", "pip install 'torch")]
)
def test_doctor_explains_a_failed_import(module, fix):
    process = run_without(module, "doctor")
    assert (process.returncode, process.stderr) == (1, "")
    problem, advice = process.stdout.splitlines()[-2:]
    assert module in problem
    assert fix in advice
