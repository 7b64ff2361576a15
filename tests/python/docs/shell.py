"""The lines of a page's shell blocks. Each runs, unless `_UNRUN` says why it cannot."""

import os
import re
import runpy
import shlex
import string
import subprocess
import sys
from dataclasses import dataclass

from docs import interfaces
from docs.manual import ROOT
from narrowbit._cli import main

_ASSIGNMENT = re.compile(r"([A-Z_]+)=(.*)")
# By the start of a line: why it is not run, and what is checked of the words after its first.
_UNRUN = {
    "make": (
        "it builds the project, and runs these tests or the same commands",
        interfaces.check_make,
    ),
    "pip": ("it would change this environment", interfaces.check_pip),
    "cmake": ("`make test-example` runs it", interfaces.check_cmake),
    "build/example/linear_layer": ("`make test-example` runs it", None),
    "pytest": ("it runs tests of this suite", interfaces.check_pytest),
    "torchrun": ("tests/python/parallel starts such processes", interfaces.check_torchrun),
    "vllm": ("it needs vLLM and a GPU", None),
    "narrowbit bench": ("tests/python/bench runs it at small sizes", interfaces.check_command),
    "python tests/round_trips/": ("it needs the producers' packages", interfaces.check_script),
}
# Options that make a script quick.
_SHORTER = {
    "examples/python/finetune.py": ["--steps", "1"],
    "scripts/train_shapes.py": ["--steps", "1"],
}


@dataclass(frozen=True)
class Line:
    place: str
    text: str
    variables: dict[str, str]  # that the page has set so far
    words: tuple[str, ...]  # expanded, and without the assignments before them

    @property
    def unrun(self):
        command = " ".join(self.words)
        return next((entry for start, entry in _UNRUN.items() if command.startswith(start)), None)


def lines_of(block, variables):
    """Adds to `variables` what the block assigns."""
    for offset, text in enumerate(block.code.splitlines()):
        words = shlex.split(text, comments=True)
        own = {}
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            own[assignment[1]] = assignment[2]
            del words[0]
        if not words:
            variables |= own
            continue
        expanded = tuple(string.Template(word).safe_substitute(variables) for word in words)
        yield Line(f"{block.page.name}:{block.line + offset}", text, variables | own, expanded)


def run_line(line, monkeypatch):
    program, *words = line.words
    with monkeypatch.context() as patch:
        for name, value in line.variables.items():
            patch.setenv(name, value)
        if program == "narrowbit":
            assert main(words) == 0
        elif program == "python":
            script = os.fspath(ROOT / words[0])
            patch.setattr(sys, "argv", [script, *words[1:], *_SHORTER.get(words[0], ())])
            runpy.run_path(script, run_name="__main__")
        else:
            subprocess.run(["bash", "-e", "-c", line.text], check=True)
