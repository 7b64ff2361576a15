"""Arguments that several commands share."""

from typing import Annotated

import typer

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder, or a model's id on the Hugging Face hub.")
]
NoOptimize = Annotated[
    bool, typer.Option("--no-optimize", help="Run the model as it is, with nothing fused.")
]
Device = Annotated[
    str | None,
    typer.Option(metavar="D", help="cpu, cuda or cuda:N.", show_default="a GPU if there is one"),
]
