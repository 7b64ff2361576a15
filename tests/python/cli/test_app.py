"""The command as a process, and `doctor`."""

import re
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
import typer

from narrowbit import ops
from narrowbit._cli.app import app, main
from narrowbit._library import native

COMMANDS = typer.main.get_command(app).commands


def run_without(module, *arguments):
    """Runs `python -m narrowbit` where importing `module` fails."""
    script = f"import runpy, sys; sys.modules[{module!r}] = None; runpy.run_module('narrowbit')"
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_help_imports_nothing_slow():
    script = f"""
import sys
from narrowbit._cli import main
for arguments in [[], ["--help"], *([name, "--help"] for name in {list(COMMANDS)})]:
    assert main(arguments) == 0
sys.exit(str(sys.modules.keys() & {{"torch", "numpy", "transformers", "diffusers"}}))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stderr == "set()\n"
    assert process.stdout.count("Usage: narrowbit") == 2 + len(COMMANDS)


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_shows_no_value_beside_a_switch(command, capsys):
    assert main([*command, "--help"]) == 0
    shown = capsys.readouterr().out
    assert "Options" in shown
    assert not re.search(r"<bool", shown)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_in_sentences(name):
    for text in (COMMANDS[name].help, *(parameter.help for parameter in COMMANDS[name].params)):
        assert text.endswith(".")


def test_a_flag_takes_the_same_kind_of_value_everywhere():
    kinds = defaultdict(set)
    for name in COMMANDS.keys() - {"bench"}:  # whose options are lists
        for parameter in COMMANDS[name].params:
            kinds[parameter.opts[0]].add(parameter.metavar)
    assert {flag: own for flag, own in kinds.items() if len(own) > 1} == {
        "--output": {"DIR", "FILE"},
        "--calibration": {"FILE|self|none", "FILE|self"},  # a search needs data
    }


@pytest.mark.parametrize("words", ["quantize M -o out --scheme nf4", "generate M hi", "inspect M"])
def test_a_crash_is_one_line_and_no_verdict(run, models, monkeypatch, words):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: 1 / 0)
    arguments = (models / "llama" if word == "M" else word for word in words.split())
    assert run(*arguments).refusal().endswith("error: ZeroDivisionError: division by zero")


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
