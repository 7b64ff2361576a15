"""Runs the families of `narrowbit bench`, each at the sizes given or at its own."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from narrowbit._bench import attention, flux, four_bit, linear, llama, memory, moe, smoothquant
from narrowbit._bench.moe import Sizes
from narrowbit._bench.table import Table
from narrowbit._cli.bench.words import (
    read_attention_case,
    read_count,
    read_dtype,
    read_expert_sizes,
    read_weight_shape,
)
from narrowbit._device import choose_device
from narrowbit._diffusion import require_diffusers
from narrowbit._library import native
from narrowbit._nn.schemes import Scheme, get_scheme

_JSON_VERSION = 1
_DEFAULT_SCHEMES = {
    "4bit": ("nf4", "int4"),
    "flux": ("fp8",),
    "llama": ("int8", "fp8", "nf4", "int4"),
}
_SMOOTHQUANT_ROWS = (1, 8, 16, 32, 48, 64, 128, 256, 1024)
_GPU_ROWS = {"linear": (1, 8, 16, 128, 1024, 4096), "4bit": (1, 8, 16, 32, 128, 1024, 4096)}

Lists = dict[str, list[str]]


def run_families(
    names: list[str], lists: Lists, device: str | None, compiled: str, *, as_json: bool
) -> None:
    chosen = choose_device(device)
    # All families check their options before any of them runs.
    runs = [_tables(name, lists, chosen, compiled) for name in names]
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


def usual_families(families: Iterable[str], lists: Lists) -> list[str]:
    """A family sits out for a scheme that it cannot take, and for shapes of weights."""
    sits_out = {
        "flux": True,  # it needs diffusers, and 35 GB on a GPU
        "llama": True,  # it needs 22 GB on a GPU, and minutes to compile its baselines
        "4bit": not all(scheme.packing for scheme in _schemes("4bit", lists)),
        "attention": "--shape" in lists,
        "moe": "--shape" in lists or any(s.activations == "static" for s in _schemes("moe", lists)),
    }
    return [family for family in families if not sits_out.get(family)]


def _schemes(family: str, lists: Lists) -> list[Scheme]:
    defaults = _DEFAULT_SCHEMES.get(family, ("int8", "fp8"))
    return [get_scheme(name) for name in lists.get("--scheme", defaults)]


def _tables(family: str, lists: Lists, device: torch.device, compiled: str) -> Iterator[Table]:
    schemes = _schemes(family, lists)
    if family == "memory":
        return memory.tables(schemes)
    on_cpu = device.type == "cpu"
    names = lists.get("-d", ["fp32" if family != "smoothquant" and on_cpu else "bf16"])
    dtypes = [read_dtype(name) for name in names]
    if family in ("flux", "llama"):
        return _model_tables(family, device, dtypes, schemes, compiled)
    if family == "attention":
        return attention.tables(
            device, dtypes, [read_attention_case(word) for word in lists.get("--shape", ())]
        )
    rows = [read_count("-m", word) for word in lists.get("-m", ())]
    if family == "smoothquant":
        columns = [read_count("-n", word) for word in lists.get("-n", ["5120"])]
        return smoothquant.tables(device, dtypes, rows or _SMOOTHQUANT_ROWS, columns)
    if family == "moe":
        sizes = [read_expert_sizes(word) for word in lists.get("--shape", ())]
        sizes = sizes or [moe.SMALL if on_cpu else moe.QWEN3_30B_A3B]
        _check_expert_schemes(schemes, sizes)
        return moe.tables(device, dtypes, rows or [16, 256 if on_cpu else 4096], sizes, schemes)
    shapes = [read_weight_shape(word) for word in lists.get("--shape", ())]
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
            raise ValueError(f"--scheme has {scheme.name!r}, but `bench 4bit` needs a 4-bit one")
    weights = shapes or [four_bit.LLAMA_8B_MLP_WEIGHT]
    return four_bit.tables(device, dtypes, rows, weights, layers, schemes)


def _model_tables(
    family: str,
    device: torch.device,
    dtypes: list[torch.dtype],
    schemes: list[Scheme],
    compiled: Any,
) -> Iterator[Table]:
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


def _check_expert_schemes(schemes: list[Scheme], shapes: list[Sizes]) -> None:
    for scheme, sizes in itertools.product(schemes, shapes):
        if scheme.activations == "static":
            raise ValueError(f"--scheme has {scheme.name!r}, but experts take no static scheme")
        if not (scheme.fitted(sizes.hidden) and scheme.fitted(sizes.width)):
            raise ValueError(f"--shape needs sizes in multiples of 32 for {scheme.name}")


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = native.cuda_info()["devices"][device.index or 0]
        hardware = f"{gpu['name']} ({gpu['path']} kernels)"
    else:
        hardware = f"CPU ({native.cpu_info()['active_isa']}, {torch.get_num_threads()} threads)"
    return f"{hardware}, narrowbit {native.version()}, torch {torch.__version__}"
