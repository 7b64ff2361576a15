"""Arguments that several commands share."""

import json
from typing import Annotated, Any

import typer

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder, or a model's id on the Hugging Face hub.")
]
Output = Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")]
Force = Annotated[
    bool, typer.Option("--force", help="Replace a checkpoint that is already in DIR.")
]
NoOptimize = Annotated[
    bool, typer.Option("--no-optimize", help="Run the model as it is, with nothing fused.")
]
Device = Annotated[
    str | None,
    typer.Option(metavar="D", help="cpu, cuda or cuda:N.", show_default="a GPU if there is one"),
]


def pipeline_argument(assignment: str) -> tuple[str, Any]:
    """The value is JSON where it reads as such, and otherwise a string."""
    key, sign, value = assignment.partition("=")
    if not (key and sign):
        raise ValueError(f"--option is {assignment!r}, but must be KEY=VALUE")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value
