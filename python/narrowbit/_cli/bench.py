"""`narrowbit bench`."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from narrowbit._cli.options import AsJson, Device

if TYPE_CHECKING:
    import torch

    from narrowbit._bench.attention import Case
    from narrowbit._bench.moe import Sizes
    from narrowbit._bench.table import Table
    from narrowbit._nn.schemes import Scheme

_JSON_VERSION = 1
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
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_COMPILED = ("yes", "no", "only")
_DEFAULT_SCHEMES = {
    "4bit": ("nf4", "int4"),
    "flux": ("fp8",),
    "llama": ("int8", "fp8", "nf4", "int4"),
}
_SMOOTHQUANT_ROWS = (1, 8, 16, 32, 48, 64, 128, 256, 1024)
_GPU_ROWS = {"linear": (1, 8, 16, 128, 1024, 4096), "4bit": (1, 8, 16, 32, 128, 1024, 4096)}

Lists = dict[str, list[str]]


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
        raise ValueError(f"FAMILY is {family!r}, but must be one of {', '.join(_FAMILIES)}")
    given = {"-d": dtypes, "-m": rows, "-n": columns, "--shape": shapes, "--scheme": schemes}
    lists = {flag: re.split(r"[,\s]+", ",".join(words)) for flag, words in given.items() if words}
    for flag in lists:
        if family is not None and flag not in _FAMILIES[family]:
            raise ValueError(f"{flag} was given, but `bench {family}` does not use it")
    if compiled is not None:
        if family not in ("flux", "llama"):
            raise ValueError("--compiled is for `bench flux` and `bench llama`")
        if compiled not in _COMPILED:
            raise ValueError(f"--compiled is {compiled!r}, but must be yes, no or only")
        if compiled == "only" and schemes:
            raise ValueError("--scheme was given, but `--compiled only` times no scheme")

    import torch

    from narrowbit._device import choose_device

    chosen = choose_device(device)
    # All families check their options before any of them runs.
    names = [family] if family else _all_families(lists)
    runs = [_tables(name, lists, chosen, compiled or "yes") for name in names]
    machine = _describe(chosen)
    try:
        if as_json:
            tables = [dataclasses.asdict(table) for table in itertools.chain(*runs)]
            print(json.dumps({"version": _JSON_VERSION, "machine": machine, "tables": tables}))
        else:
            print(f"{machine}\n")
            for table in itertools.chain(*runs):
                print(table.markdown(), flush=True)
    except RuntimeError as error:  # PyTorch has no class of its own for a CPU's allocator
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise ValueError(f"these sizes do not fit on {chosen}; choose smaller ones") from None


def _all_families(lists: Lists) -> list[str]:
    """A family sits out for a scheme that it cannot take, and for shapes of weights."""
    sits_out = {
        "flux": True,  # it needs diffusers, and 35 GB on a GPU
        "llama": True,  # it needs 22 GB on a GPU, and minutes to compile its baselines
        "4bit": not all(scheme.packing for scheme in _schemes("4bit", lists)),
        "attention": "--shape" in lists,
        "moe": "--shape" in lists or any(s.activations == "static" for s in _schemes("moe", lists)),
    }
    return [family for family in _FAMILIES if not sits_out.get(family)]


def _schemes(family: str, lists: Lists) -> "list[Scheme]":
    from narrowbit._nn.schemes import get_scheme

    defaults = _DEFAULT_SCHEMES.get(family, ("int8", "fp8"))
    return [get_scheme(name) for name in lists.get("--scheme", defaults)]


def _tables(family: str, lists: Lists, device: "torch.device", compiled: str) -> "Iterator[Table]":
    import torch

    from narrowbit._bench import attention, four_bit, linear, memory, moe, smoothquant

    schemes = _schemes(family, lists)
    if family == "memory":
        return memory.tables(schemes)
    on_cpu = device.type == "cpu"
    names = lists.get("-d", ["fp32" if family != "smoothquant" and on_cpu else "bf16"])
    dtypes = [getattr(torch, _dtype_name(name)) for name in names]
    if family in ("flux", "llama"):
        return _model_tables(family, device, dtypes, schemes, compiled)
    if family == "attention":
        return attention.tables(device, dtypes, [_case(word) for word in lists.get("--shape", ())])
    rows = [_size("-m", word) for word in lists.get("-m", ())]
    if family == "smoothquant":
        columns = [_size("-n", word) for word in lists.get("-n", ["5120"])]
        return smoothquant.tables(device, dtypes, rows or _SMOOTHQUANT_ROWS, columns)
    if family == "moe":
        sizes = [_expert_sizes(word) for word in lists.get("--shape", ())]
        sizes = sizes or [moe.SMALL if on_cpu else moe.QWEN3_30B_A3B]
        _check_expert_schemes(schemes, sizes)
        return moe.tables(device, dtypes, rows or [16, 256 if on_cpu else 4096], sizes, schemes)
    shapes = [_shape(word) for word in lists.get("--shape", ())]
    for scheme, (_, inputs) in itertools.product(schemes, shapes):
        if scheme.fitted(inputs) is None:
            raise ValueError(
                f"--shape has a K of {inputs}, but {scheme.name} needs a multiple of 32"
            )
    layers = shapes or ([(4096, 4096)] if on_cpu else linear.LLAMA_8B_LAYER)
    rows = rows or ([1, 16, 128] if on_cpu else list(_GPU_ROWS[family]))
    if family == "linear":
        return linear.tables(device, dtypes, rows, layers, schemes)
    for scheme in schemes:
        if scheme.packing is None:
            raise ValueError(
                f"--scheme has {scheme.name!r}, but `bench 4bit` takes only 4-bit ones"
            )
    weights = shapes or [four_bit.LLAMA_8B_MLP_WEIGHT]
    return four_bit.tables(device, dtypes, rows, weights, layers, schemes)


def _model_tables(
    family: str,
    device: "torch.device",
    dtypes: "list[torch.dtype]",
    schemes: "list[Scheme]",
    compiled: Any,
) -> "Iterator[Table]":
    from narrowbit._bench import flux, llama
    from narrowbit._diffusion import require_diffusers

    for scheme in schemes:
        if scheme.activations == "static":
            raise ValueError(
                f"--scheme has {scheme.name!r}, but `bench {family}` calibrates nothing"
            )
    on_cpu = device.type == "cpu"
    if family == "llama":
        size = llama.SMALL if on_cpu else llama.LLAMA_3_1_8B
        return llama.tables(device, dtypes, size, schemes, compiled)
    require_diffusers()
    return flux.tables(device, dtypes, flux.SMALL if on_cpu else flux.FLUX_1_DEV, schemes, compiled)


def _dtype_name(word: str) -> str:
    if word not in _DTYPES and word not in _DTYPES.values():
        raise ValueError(f"-d has {word!r}, but takes only {', '.join(_DTYPES)}")
    return _DTYPES.get(word, word)


def _size(flag: str, word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise ValueError(f"{flag} has {word!r}, but takes only positive whole numbers")
    return int(word)


def _shape(word: str) -> tuple[int, int]:
    outputs, cross, inputs = word.partition("x")
    if not cross:
        raise ValueError(f"--shape has {word!r}, but takes only the form NxK, such as 4096x4096")
    return _size("--shape", outputs), _size("--shape", inputs)


def _case(word: str) -> "Case":
    from narrowbit._attention.drop_in import MAX_HEAD_SIZE
    from narrowbit._bench.attention import Case

    sizes = word.removesuffix(":causal").split("x")
    if len(sizes) != 4:
        raise ValueError(
            f"--shape has {word!r}, but `bench attention` takes only batch, heads, tokens and "
            "head size, such as 1x24x4608x128 or 1x24x4608x128:causal"
        )
    shape = tuple(_size("--shape", size) for size in sizes)
    if shape[3] > MAX_HEAD_SIZE:
        raise ValueError(f"--shape has a head size of {shape[3]}, but the most is {MAX_HEAD_SIZE}")
    return Case(shape, word.endswith(":causal"))


def _expert_sizes(word: str) -> "Sizes":
    from narrowbit._bench.moe import Sizes

    sizes = [_size("--shape", size) for size in word.split("x")]
    if len(sizes) != 4 or sizes[3] > sizes[2]:
        raise ValueError(
            f"--shape has {word!r}, but `bench moe` takes only the hidden size, an expert's width, "
            "the experts, and how many of them a token takes, such as 2048x768x128x8"
        )
    return Sizes(*sizes)


def _check_expert_schemes(schemes: "list[Scheme]", shapes: "list[Sizes]") -> None:
    for scheme, sizes in itertools.product(schemes, shapes):
        if scheme.activations == "static":
            raise ValueError(f"--scheme has {scheme.name!r}, but experts take no static scheme")
        if not (scheme.fitted(sizes.hidden) and scheme.fitted(sizes.width)):
            raise ValueError(f"--shape needs sizes in multiples of 32 for {scheme.name}")


def _describe(device: "torch.device") -> str:
    import torch

    from narrowbit._library import native

    if device.type == "cuda":
        gpu = native.cuda_info()["devices"][device.index or 0]
        hardware = f"{gpu['name']} ({gpu['path']} kernels)"
    else:
        hardware = f"CPU ({native.cpu_info()['active_isa']}, {torch.get_num_threads()} threads)"
    return f"{hardware}, narrowbit {native.version()}, torch {torch.__version__}"
