"""The arguments of `narrowbit generate`."""

import math
from typing import Annotated

import typer

from narrowbit._cli import options


def generate(
    model: options.Model,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The text to answer or continue.")
    ],
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most tokens to write.")
    ] = 128,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="Sample at this temperature. 0 is greedy.")
    ] = 0.0,
    no_chat: Annotated[
        bool, typer.Option("--no-chat", help="Continue PROMPT as it is, with no chat template.")
    ] = False,
    device: options.Device = None,
) -> None:
    """Write text with a quantized or a float model."""
    if not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature is {temperature}, but must be a finite number, 0 or more")
    from narrowbit._cli.generation import run

    run(model, prompt, max_new_tokens, temperature, not no_chat, device)
