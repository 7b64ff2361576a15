"""Prints what the Makefile installs to `build` or to `check` narrowbit, from pyproject.toml."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
cmake = "cmake" + project["tool"]["scikit-build"]["cmake"]["version"]
extras = project["project"]["optional-dependencies"]
# Each minor release of a linter brings new rules, so moving to one is a change of its own.
linters = ["ruff~=0.17.8", "mypy~=2.5.0"]
requirements = {
    "build": [*project["build-system"]["requires"], cmake, "ninja", "uv"],
    "check": [*project["project"]["dependencies"], *extras["test"], *extras["diffusion"], *linters],
}
print(*requirements[sys.argv[1]], sep="\n")
