"""The arguments and the output of `narrowbit gate`."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from narrowbit._cli import options as shared
from narrowbit._cli.terminal import progress_display

_SCHEME, _TEXT = "Quantizing the reference", "Language models"
_PIPELINES, _VISUAL = "Pipelines", "Pipelines, images and clips"
_FLAGS = {
    "prompts": "--prompt",
    "seeds": "--seed",
    "options": "--option",
    "select": "-k",
    "optimize": "--no-optimize",
}


def _flag(name: str) -> str:
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


def _option(
    name: str, metavar: str | None, help: str, panel: str | None, default: str | bool = False
) -> Any:
    return typer.Option(
        _flag(name), metavar=metavar, help=help, rich_help_panel=panel, show_default=default
    )


def gate(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="REFERENCE",
            help="A language model or pipeline (a folder or a hub id), an image, a clip, "
            "a folder of those, or a suite of cases in a .toml file.",
        ),
    ],
    candidate: Annotated[
        str | None, typer.Argument(metavar="CANDIDATE", help="Another of the same kind.")
    ] = None,
    scheme: Annotated[
        str | None, _option("scheme", "S", "Make the candidate as `quantize` would.", _SCHEME)
    ] = None,
    calibration: Annotated[
        str | None, _option("calibration", "FILE|self|none", "As for `quantize`.", _SCHEME)
    ] = None,
    skip: Annotated[
        list[str] | None, _option("skip", "NAME", "A module that stays float. Repeatable.", _SCHEME)
    ] = None,
    include: Annotated[
        list[str] | None, _option("include", "NAME", "One to quantize too. Repeatable.", _SCHEME)
    ] = None,
    attention: Annotated[
        str | None, _option("attention", "int8", "Use 8-bit attention too.", _SCHEME)
    ] = None,
    text: Annotated[
        Path | None, _option("text", "FILE", "The text to score.", _TEXT, "the reference writes it")
    ] = None,
    max_tokens: Annotated[
        int | None, _option("max_tokens", "N", "The most tokens to run.", _TEXT, "8192")
    ] = None,
    window: Annotated[
        int | None, _option("window", "N", "The tokens in a window.", _TEXT, "512")
    ] = None,
    max_kl: Annotated[
        float | None, _option("max_kl", "X", "The limit on mean KL, in nats.", _TEXT, "0.05")
    ] = None,
    max_ppl_ratio: Annotated[
        float | None, _option("max_ppl_ratio", "X", "A limit on the perplexity ratio.", _TEXT)
    ] = None,
    prompts: Annotated[
        list[str] | None, _option("prompts", "TEXT", "A prompt. Repeatable.", _PIPELINES)
    ] = None,
    prompt_file: Annotated[
        Path | None, _option("prompt_file", "FILE", "Prompts, one on each line.", _PIPELINES)
    ] = None,
    size: Annotated[str | None, _option("size", "WxH", "Width and height.", _PIPELINES)] = None,
    steps: Annotated[int | None, _option("steps", "N", "Denoising steps.", _PIPELINES)] = None,
    frames: Annotated[int | None, _option("frames", "N", "Frames of a clip.", _PIPELINES)] = None,
    options: Annotated[
        list[str] | None,
        _option("options", "KEY=VALUE", "An argument of the call. Repeatable.", _PIPELINES),
    ] = None,
    offload: Annotated[
        bool, _option("offload", None, "Keep one component on the GPU at a time.", _PIPELINES)
    ] = False,
    noise_floor: Annotated[
        bool,
        _option("noise_floor", None, "Score the reference under other attention too.", _PIPELINES),
    ] = False,
    max_lpips: Annotated[
        float | None,
        _option("max_lpips", "X", "The limit on mean LPIPS.", _VISUAL, "0.15; 0.20 for video"),
    ] = None,
    backbone: Annotated[
        str | None, _option("backbone", "alex|vgg", "The network of LPIPS.", _VISUAL, "alex")
    ] = None,
    backbone_weights: Annotated[
        str | None,
        _option("backbone_weights", "SOURCE", "A hub id or a path.", _VISUAL, "torchvision's"),
    ] = None,
    full_resolution: Annotated[
        bool, _option("full_resolution", None, "Do not resize images to 256x256.", _VISUAL)
    ] = False,
    value_range: Annotated[
        tuple[float, float] | None,
        _option("value_range", "LOW HIGH", "Black and white in a file of floats.", _VISUAL),
    ] = None,
    task: Annotated[
        str | None, _option("task", "text|image|video", "What the two must be.", None)
    ] = None,
    seeds: Annotated[
        list[int] | None, _option("seeds", "N", "A random seed. Repeatable for pipelines.", None)
    ] = None,
    dtype: Annotated[
        str | None, _option("dtype", "bf16|fp16|fp32", "The dtype to load models in.", None)
    ] = None,
    no_optimize: Annotated[
        bool, _option("optimize", None, "Run the candidate as it is, with nothing fused.", None)
    ] = False,
    device: shared.Device = None,
    select: Annotated[
        list[str] | None,
        _option("select", "PATTERN", "Run the suite's cases whose id has it. Repeatable.", None),
    ] = None,
    reports: Annotated[
        list[Path] | None,
        _option("report", "FILE", "Write a .md, .json, .xml or .html report. Repeatable.", None),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Compare a quantized model, or its output, with the reference: PASS or FAIL."""
    arguments = dict(locals(), options=options and dict(map(shared.pipeline_argument, options)))
    arguments["optimize"] = False if no_optimize else None

    from narrowbit._quality.gate import describe_error, run_gate
    from narrowbit._quality.options import OPTIONS
    from narrowbit._quality.reports import Report, check_report_path, print_report

    def save(report: Report) -> None:
        with contextlib.ExitStack() as files:  # each is tried, whatever becomes of the others
            for path in reports or ():
                files.callback(report.save, path)

    for path in reports or ():
        check_report_path(path)
        if any(own and _is_same_file(path, own) for own in (text, prompt_file, calibration)):
            raise ValueError(f"the report {path} would replace a file that the gate reads")
    given = {name: value for name, value in arguments.items() if name in OPTIONS}
    try:
        with progress_display() as progress:
            report = run_gate(reference, candidate, given, select or (), _flag, progress, save)
        try:
            if as_json:
                print(report.to_json())
            else:
                print_report(report)
        finally:  # a closed pipe must not cost the files
            save(report)
    except Exception as error:  # a traceback would exit with 1, and so pass for a verdict
        raise ValueError(describe_error(error)) from error
    if causes := [f"case {one.id!r}: {one.error}" for one in report.cases if one.error is not None]:
        raise ValueError("; ".join(causes))
    raise typer.Exit(0 if report.passed else 1)


def _is_same_file(first: Path, second: str | Path) -> bool:
    return first.expanduser().resolve() == Path(second).expanduser().resolve()
