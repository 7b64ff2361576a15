"""The arguments of `narrowbit generate`."""

import math
from typing import Annotated, Any

import typer

from narrowbit._cli import options

_DEFAULT_TOKENS = 128


def _for_text(flag: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel="Language models", **more)


def _for_pictures(*flags: str, metavar: str | None, help: str, default: str | bool = False) -> Any:
    return typer.Option(
        *flags, metavar=metavar, help=help, rich_help_panel="Pipelines", show_default=default
    )


def generate(
    model: options.Model,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The text to answer, continue or draw.")
    ],
    max_new_tokens: Annotated[
        int | None,
        _for_text(
            "--max-new-tokens",
            "N",
            "The most tokens to write.",
            min=1,
            show_default=str(_DEFAULT_TOKENS),
        ),
    ] = None,
    temperature: Annotated[
        float | None,
        _for_text("--temperature", "T", "Sample at this temperature.", show_default="0, greedy"),
    ] = None,
    no_chat: Annotated[
        bool, _for_text("--no-chat", None, "Continue PROMPT as it is, with no chat template.")
    ] = False,
    output: Annotated[
        str | None,
        _for_pictures("--output", "-o", metavar="FILE", help="The picture or the clip to write."),
    ] = None,
    size: Annotated[
        str | None, _for_pictures("--size", metavar="WxH", help="Width and height.")
    ] = None,
    steps: Annotated[
        int | None, _for_pictures("--steps", metavar="N", help="Denoising steps.")
    ] = None,
    frames: Annotated[
        int | None, _for_pictures("--frames", metavar="N", help="Frames of a clip.")
    ] = None,
    seed: Annotated[
        int | None, _for_pictures("--seed", metavar="N", help="The random seed.", default="42")
    ] = None,
    option: Annotated[
        list[str] | None,
        _for_pictures("--option", metavar="KEY=VALUE", help="An argument of the call. Repeatable."),
    ] = None,
    dtype: Annotated[
        str | None,
        _for_pictures(
            "--dtype", metavar="bf16|fp16|fp32", help="Of what is float.", default="bf16"
        ),
    ] = None,
    offload: Annotated[
        bool, _for_pictures("--offload", metavar=None, help="Keep one model at a time on the GPU.")
    ] = False,
    no_optimize: options.NoOptimize = False,
    device: options.Device = None,
) -> None:
    """Write text, a picture or a clip with a quantized or a float model."""
    if not 0 <= (temperature or 0) < math.inf:
        raise ValueError(f"--temperature is {temperature}, but must be a finite number, 0 or more")
    from narrowbit._checkpoint.files import Source
    from narrowbit._diffusion import source_kind

    for_text = {"max-new-tokens": max_new_tokens, "temperature": temperature, "no-chat": no_chat}
    settings = {"size": size, "steps": steps, "frames": frames, "dtype": dtype}
    for_pictures = {
        "output": output,
        **settings,
        "seed": seed,
        "option": option,
        "offload": offload,
    }
    kind = source_kind(model)
    if kind == "model":
        raise ValueError(f"{model} is only one model of a pipeline; give the pipeline's folder")
    if kind is None:
        Source(model).config_file()  # explains a source that cannot be reached
        _refuse(for_pictures, f"pipelines, and {model} has no model_index.json")
        from narrowbit._cli.generation import run

        limit = max_new_tokens or _DEFAULT_TOKENS
        run(model, prompt, limit, temperature or 0, not no_chat, not no_optimize, device)
        return
    _refuse(for_text, f"language models, and {model} is a pipeline")
    if output is None:
        raise ValueError(f"{model} is a pipeline, so -o FILE must say where its output goes")
    from narrowbit._cli.drawing import draw

    arguments = dict(map(options.pipeline_argument, option or ()))
    draw(model, prompt, output, settings, arguments, seed, offload, not no_optimize, device)


def _refuse(flags: dict[str, Any], audience: str) -> None:
    for flag, value in flags.items():
        if value is not None and value is not False:
            raise ValueError(f"--{flag} is for {audience}")
