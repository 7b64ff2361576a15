"""Runs each page's code, from top to bottom, in an empty folder."""

import gc
import json
import textwrap
import tomllib
from pathlib import Path

import pytest
import torch

from docs import interfaces
from docs.manual import PAGES, ROOT
from docs.shell import Line, lines_of, run_line
from docs.stand_ins import StandIns, shrink_defaults

_EXCERPTS_OF = {"cpp": "examples/cpp/linear_layer.cpp", "cmake": "examples/cpp/CMakeLists.txt"}
_PARSERS = {"json": json.loads, "toml": tomllib.loads}
_OPTIONAL_PACKAGES = ("diffusers", "peft")


def steps_of(page):
    """Its blocks, with those for the shell cut into lines."""
    variables = {}
    for block in page.blocks:
        if block.language == "sh":
            yield from lines_of(block, variables)
        elif block.language != "text":
            yield block


STEPS = {name: steps for name, page in PAGES.items() if (steps := list(steps_of(page)))}
UNRUN = [step for steps in STEPS.values() for step in steps if getattr(step, "unrun", None)]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    gc.freeze()  # the gate collects garbage, and would walk all that the libraries hold each time
    yield StandIns(tmp_path_factory.mktemp("stand-ins"))
    gc.unfreeze()


def run_python(block, names):
    code = block.code if torch.cuda.is_available() else block.code.replace('"cuda"', '"cpu"')
    earlier = set(names)
    exec(compile("\n" * (block.line - 1) + code, block.page, "exec"), names)
    for name in names.keys() - earlier:
        if name.startswith("test_"):
            names[name]()


def run_block(block, names):
    if block.title:
        Path(block.title).write_text(block.code)
    if block.language == "python":
        if block.title:  # a later command starts it
            interfaces.check_calls(block.code)
        else:
            run_python(block, names)
    elif block.language in _PARSERS:
        _PARSERS[block.language](block.code)
    elif block.language in _EXCERPTS_OF:  # which `make test-example` builds and runs
        example = (ROOT / _EXCERPTS_OF[block.language]).read_text()
        assert block.code in example or textwrap.indent(block.code, "  ") in example
    else:
        pytest.fail(f"nothing tests a block of {block.language!r}; mark output as `text`")


@pytest.mark.parametrize("page", STEPS)
def test_a_page_runs(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shrink_defaults(monkeypatch)
    names = {}
    for step in STEPS[page]:
        is_line = isinstance(step, Line)
        if is_line and step.unrun:
            continue
        try:
            stand_ins.provide(" ".join(step.words) if is_line else step.code, tmp_path, monkeypatch)
            run_line(step, monkeypatch) if is_line else run_block(step, names)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name in _OPTIONAL_PACKAGES:
                pytest.skip(f"{step.place} needs {error.name}")
            error.add_note(f"in {step.place}")
            raise


@pytest.mark.parametrize("line", UNRUN, ids=lambda line: line.place)
def test_a_command_that_cannot_run_here(line):
    reason, check = line.unrun
    if check:
        check(line.words[1:])
    pytest.skip(f"{line.place} is not run: {reason}")
