"""The arguments of `narrowbit generate`."""

import math
from typing import Annotated, Any

import typer

from narrowbit._cli import options as shared
from narrowbit._cli.options import PIPELINES, TEXT, flag, option

_DEFAULT_TOKENS = 128


def generate(
    model: shared.Model,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The text to answer, continue or draw.")
    ],
    max_new_tokens: Annotated[
        int | None,
        option("max_new_tokens", "N", "The most tokens to write.", TEXT, str(_DEFAULT_TOKENS)),
    ] = None,
    temperature: Annotated[
        float | None, option("temperature", "T", "Sample at this temperature.", TEXT, "0, greedy")
    ] = None,
    no_chat: Annotated[
        bool, option("no_chat", None, "Continue PROMPT as it is, with no chat template.", TEXT)
    ] = False,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The picture or the clip to write.",
            rich_help_panel=PIPELINES,
        ),
    ] = None,
    size: shared.Size = None,
    steps: shared.Steps = None,
    frames: shared.Frames = None,
    seed: Annotated[
        int | None, option("seed", "N", "A random seed.", default="42 for a pipeline")
    ] = None,
    options: shared.PipelineOptions = None,
    dtype: Annotated[
        str | None,
        option("dtype", "bf16|fp16|fp32", "The dtype to load models in.", PIPELINES, "bf16"),
    ] = None,
    offload: shared.Offload = False,
    no_optimize: shared.NoOptimize = False,
    device: shared.Device = None,
) -> None:
    """Write text, a picture or a clip with a quantized or a float model."""
    if max_new_tokens is not None and max_new_tokens < 1:
        raise ValueError(
            f"--max-new-tokens is {max_new_tokens}, but needs to be a whole number, 1 or more"
        )
    if not 0 <= (temperature or 0) < math.inf:
        raise ValueError(
            f"--temperature is {temperature}, but needs to be a finite number, 0 or more"
        )
    if not 0 <= (seed or 0) < 2**64:
        raise ValueError(f"--seed is {seed}, but needs to be from 0 to 2^64 - 1")
    from narrowbit._checkpoint.files import Source
    from narrowbit._diffusion import source_kind

    for_text = {"max_new_tokens": max_new_tokens, "temperature": temperature, "no_chat": no_chat}
    settings = {"size": size, "steps": steps, "frames": frames, "dtype": dtype}
    for_pictures = {
        "output": output,
        **settings,
        "options": options,
        "offload": offload,
    }
    kind = source_kind(model)
    if kind == "model":
        raise ValueError(f"{model} is only one model of a pipeline; give the pipeline's folder")
    if kind is None:
        Source(model).config_file()  # explains a source that cannot be reached
        _refuse(for_pictures, f"pipelines, and {model} has no model_index.json")
        from narrowbit._cli.generate.text import write

        limit = max_new_tokens or _DEFAULT_TOKENS
        write(model, prompt, limit, temperature or 0, seed, not no_chat, not no_optimize, device)
        return
    _refuse(for_text, f"language models, and {model} is a pipeline")
    if output is None:
        raise ValueError(f"{model} is a pipeline, so -o FILE must say where its output goes")
    from narrowbit._cli.generate.pictures import draw

    arguments = shared.pipeline_arguments(options) or {}
    draw(model, prompt, output, settings, arguments, seed, offload, not no_optimize, device)


def _refuse(given: dict[str, Any], audience: str) -> None:
    for keyword, value in given.items():
        if value is not None and value is not False:
            raise ValueError(f"{flag(keyword)} is for {audience}")
