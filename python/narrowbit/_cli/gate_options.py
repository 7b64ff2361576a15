"""The options and the output that `narrowbit gate` and `narrowbit tune` share."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

TEXT, PIPELINES, VISUAL = "Language models", "Pipelines", "Scoring pictures and clips"
_FLAGS = {
    "prompts": "--prompt",
    "seeds": "--seed",
    "schemes": "--scheme",
    "options": "--option",
    "select": "-k",
    "optimize": "--no-optimize",
}


def flag(name: str) -> str:
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


def option(
    name: str, metavar: str | None, help: str, panel: str | None, default: str | bool = False
) -> Any:
    return typer.Option(
        flag(name), metavar=metavar, help=help, rich_help_panel=panel, show_default=default
    )


Text = Annotated[
    Path | None, option("text", "FILE", "The text to score.", TEXT, "the float model writes it")
]
MaxTokens = Annotated[
    int | None, option("max_tokens", "N", "The most tokens to score.", TEXT, "8192")
]
Window = Annotated[int | None, option("window", "N", "The tokens in a window.", TEXT, "512")]
MaxPplRatio = Annotated[
    float | None, option("max_ppl_ratio", "X", "A limit on the perplexity ratio.", TEXT)
]
Prompts = Annotated[
    list[str] | None, option("prompts", "TEXT", "A prompt to score. Repeatable.", PIPELINES)
]
PromptFile = Annotated[
    Path | None, option("prompt_file", "FILE", "Prompts, one on each line.", PIPELINES)
]
Size = Annotated[str | None, option("size", "WxH", "Width and height.", PIPELINES)]
Steps = Annotated[int | None, option("steps", "N", "Denoising steps.", PIPELINES)]
Frames = Annotated[int | None, option("frames", "N", "Frames of a clip.", PIPELINES)]
Options = Annotated[
    list[str] | None,
    option("options", "KEY=VALUE", "An argument of the call. Repeatable.", PIPELINES),
]
Backbone = Annotated[
    str | None, option("backbone", "alex|vgg", "The network of LPIPS.", VISUAL, "alex")
]
BackboneWeights = Annotated[
    str | None, option("backbone_weights", "SOURCE", "A hub id or a path.", VISUAL, "torchvision's")
]
FullResolution = Annotated[
    bool, option("full_resolution", None, "Do not resize images to 256x256.", VISUAL)
]
Seeds = Annotated[
    list[int] | None, option("seeds", "N", "A random seed. Repeatable for pipelines.", None)
]
Reports = Annotated[
    list[Path] | None,
    option("report", "FILE", "Write a .md, .json, .xml or .html report. Repeatable.", None),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def check_report_paths(paths: Iterable[Path], *inputs: str | Path | None) -> None:
    from narrowbit._quality.reports import check_report_path

    for path in paths:
        check_report_path(path)
        if any(own and _is_same_file(path, own) for own in inputs):
            raise ValueError(f"the report {path} would replace a file that the gate reads")


def save_report(report: Any, paths: Iterable[Path]) -> None:
    with contextlib.ExitStack() as files:  # each is tried, whatever becomes of the others
        for path in paths:
            files.callback(report.save, path)


def deliver(report: Any, paths: Iterable[Path], *, as_json: bool) -> None:
    from narrowbit._quality.reports import print_report

    try:
        if as_json:
            print(report.to_json())
        else:
            print_report(report)
    finally:  # a closed pipe must not cost the files
        save_report(report, paths)


def _is_same_file(first: Path, second: str | Path) -> bool:
    return first.expanduser().resolve() == Path(second).expanduser().resolve()
