"""The arguments of more than one command, so that each reads the same wherever it appears."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

TEXT, PIPELINES, VISUAL = "Language models", "Pipelines", "Scoring pictures and clips"
SCHEME_NAMES = (
    "int8, fp8, int8-static, fp8-static, fp8-block, int8-weight, fp8-weight, nf4, fp4 or int4"
)
# The flags that are not their Python keyword with dashes.
_FLAGS = {
    "prompts": "--prompt",
    "seeds": "--seed",
    "schemes": "--scheme",
    "options": "--option",
    "select": "-k",
    "optimize": "--no-optimize",
}


def flag(keyword: str) -> str:
    return _FLAGS.get(keyword, f"--{keyword.replace('_', '-')}")


def option(
    keyword: str,
    metavar: str | None,
    help: str,
    panel: str | None = None,
    default: str | bool = False,
) -> Any:
    """A switch has no `metavar`, for which typer would show its type."""
    return typer.Option(
        flag(keyword), metavar=metavar or "", help=help, rich_help_panel=panel, show_default=default
    )


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder, or a model's id on the Hugging Face hub.")
]
Output = Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")]
Force = Annotated[bool, option("force", None, "Replace a quantized checkpoint in DIR.")]
NoOptimize = Annotated[
    bool, option("optimize", None, "Run the model as it is, with nothing fused.")
]
Device = Annotated[
    str | None, option("device", "D", "cpu, cuda or cuda:N.", default="a GPU if there is one")
]
AsJson = Annotated[bool, option("json", None, "Print the result as JSON.")]

PlanFile = Annotated[
    str | None,
    option(
        "plan",
        "FILE",
        "In place of --scheme: a plan with a scheme for each layer, or a checkpoint that holds "
        "one. By default it is calibrated as it records.",
    ),
]
Calibration = Annotated[
    str | None,
    option(
        "calibration",
        "FILE|self|none",
        "A text file to calibrate on, self for text that the model samples, or none. "
        "For a pipeline, a file of prompts.",
        default="self for a language model in int8, fp8 or a static scheme",
    ),
]
Skip = Annotated[
    list[str] | None, option("skip", "NAME", "A module name or glob that stays float. Repeatable.")
]
Include = Annotated[
    list[str] | None,
    option(
        "include",
        "NAME",
        "A pipeline's component, or a sensitive layer, to quantize too. Repeatable.",
    ),
]
Attention = Annotated[
    str | None, option("attention", "int8", "Use 8-bit attention wherever that is faster.")
]

Text = Annotated[
    Path | None, option("text", "FILE", "The text to score.", TEXT, "the float model writes it")
]
MaxTokens = Annotated[
    int | None, option("max_tokens", "N", "The most tokens to run; half are scored.", TEXT, "8192")
]
Window = Annotated[int | None, option("window", "N", "The tokens in a window.", TEXT, "512")]
MaxPplRatio = Annotated[
    float | None, option("max_ppl_ratio", "X", "The limit on the perplexity ratio.", TEXT)
]

Prompts = Annotated[
    list[str] | None, option("prompts", "TEXT", "A prompt to score. Repeatable.", PIPELINES)
]
PromptFile = Annotated[
    Path | None, option("prompt_file", "FILE", "Prompts to score, one on each line.", PIPELINES)
]
Size = Annotated[str | None, option("size", "WxH", "Width and height.", PIPELINES)]
Steps = Annotated[int | None, option("steps", "N", "Denoising steps.", PIPELINES)]
Frames = Annotated[int | None, option("frames", "N", "Frames of a clip.", PIPELINES)]
PipelineOptions = Annotated[
    list[str] | None,
    option("options", "KEY=VALUE", "An argument of the pipeline's call. Repeatable.", PIPELINES),
]
Offload = Annotated[
    bool, option("offload", None, "Keep one component on the GPU at a time.", PIPELINES)
]

Backbone = Annotated[
    str | None, option("backbone", "alex|vgg", "The network of LPIPS.", VISUAL, "alex")
]
BackboneWeights = Annotated[
    str | None,
    option("backbone_weights", "SOURCE", "A hub id or a path.", VISUAL, "torchvision's"),
]
FullResolution = Annotated[
    bool, option("full_resolution", None, "Do not resize pictures to 256x256.", VISUAL)
]

Seeds = Annotated[
    list[int] | None, option("seeds", "N", "A random seed. Repeatable for pipelines.")
]
Reports = Annotated[
    list[Path] | None,
    option("report", "FILE", "Write a .md, .json, .xml or .html report. Repeatable."),
]


def pipeline_arguments(assignments: Iterable[str] | None) -> dict[str, Any] | None:
    """Each value is JSON where it reads as such, and otherwise a string."""
    return dict(map(_pipeline_argument, assignments)) if assignments else None


def _pipeline_argument(assignment: str) -> tuple[str, Any]:
    key, sign, value = assignment.partition("=")
    if not (key and sign):
        raise ValueError(f"--option is {assignment!r}, but needs to be KEY=VALUE")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value
