"""The arguments of `narrowbit bench`."""

import itertools
import re
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from narrowbit._cli.options import AsJson, Device

# The list options that each family reads.
_FAMILIES = {
    "smoothquant": ("-d", "-m", "-n"),
    "linear": ("-d", "-m", "--shape", "--scheme"),
    "4bit": ("-d", "-m", "--shape", "--scheme"),
    "attention": ("-d", "--shape"),
    "moe": ("-d", "-m", "--shape", "--scheme"),
    "memory": ("--scheme",),
    "flux": ("-d", "--scheme"),
    "llama": ("-d", "--scheme"),
}
_LIST_FLAGS = set(itertools.chain(*_FAMILIES.values()))
_COMPILED = ("yes", "no", "only")


class BenchCommand(TyperCommand):
    """Lets a list follow its flag as separate words: `-m 1 8 16`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            follows_list = len(words) >= 2 and words[-2] in _LIST_FLAGS
            if follows_list and not word.startswith("-") and word not in _FAMILIES:
                words.append(words[-2])
            words.append(word)
        return super().parse_args(ctx, words)


def _list_option(flag: str, meaning: str, default: str) -> Any:
    return typer.Option(flag, metavar="LIST", help=meaning, show_default=default)


def bench(
    family: Annotated[
        str | None,
        typer.Argument(
            metavar="FAMILY", help=f"{', '.join(_FAMILIES)}.", show_default="all but flux and llama"
        ),
    ] = None,
    dtypes: Annotated[
        list[str] | None,
        _list_option(
            "-d", "Input dtypes: bf16, fp16, fp32.", "bf16; on a CPU fp32, except for smoothquant"
        ),
    ] = None,
    rows: Annotated[list[str] | None, _list_option("-m", "Row counts.", "by family")] = None,
    columns: Annotated[
        list[str] | None, _list_option("-n", "Row lengths for smoothquant.", "5120")
    ] = None,
    shapes: Annotated[
        list[str] | None,
        _list_option(
            "--shape",
            "Weights for linear and 4bit, as NxK. For attention, BxHxLxD or BxHxLxD:causal. "
            "For moe, HIDDENxWIDTHxEXPERTSxROUTES.",
            "by family",
        ),
    ] = None,
    schemes: Annotated[
        list[str] | None,
        _list_option(
            "--scheme",
            "Schemes for linear, 4bit, moe, memory, flux and llama.",
            "int8, fp8; nf4, int4 for 4bit; fp8 for flux; all four for llama",
        ),
    ] = None,
    compiled: Annotated[
        str | None,
        typer.Option(
            metavar="yes|no|only",
            help="Whether to time the compiled baselines of flux and llama, which take minutes.",
            show_default="yes",
        ),
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Time narrowbit's kernels beside PyTorch's."""
    if family is not None and family not in _FAMILIES:
        raise ValueError(f"FAMILY is {family!r}, but needs to be one of {', '.join(_FAMILIES)}")
    given = {"-d": dtypes, "-m": rows, "-n": columns, "--shape": shapes, "--scheme": schemes}
    lists = {flag: re.split(r"[,\s]+", ",".join(words)) for flag, words in given.items() if words}
    for flag in lists:
        if family is not None and flag not in _FAMILIES[family]:
            raise ValueError(f"{flag} was given, but `bench {family}` does not use it")
    if compiled is not None:
        if family not in ("flux", "llama"):
            raise ValueError("--compiled is for `bench flux` and `bench llama`")
        if compiled not in _COMPILED:
            raise ValueError(f"--compiled is {compiled!r}, but needs to be yes, no or only")
        if compiled == "only" and schemes:
            raise ValueError("--scheme was given, but `--compiled only` times no scheme")

    from narrowbit._cli.bench.families import run_families, usual_families

    names = [family] if family else usual_families(_FAMILIES, lists)
    run_families(names, lists, device, compiled or "yes", as_json=as_json)
