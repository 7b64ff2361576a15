"""`narrowbit doctor`. It must work when nothing else does, so each step may fail on its own."""

import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

_PACKAGES = ("narrowbit", "torch", "transformers")
_REBUILD = "run `pip install --force-reinstall --no-deps .` in narrowbit's source folder"

Row = tuple[str, str]


def doctor() -> None:
    """Show what was built, what hardware was found, and how to fix a failed load."""
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        _show(package, _version(package))
    _show("location", str(Path(__file__).parents[1]))
    try:
        for row in _findings():
            _show(*row)
    except Exception as error:
        _show("problem", " ".join(str(error).split()) or type(error).__name__)
        _show("fix", _fix(error))
        raise typer.Exit(1) from None


def _show(label: str, text: str) -> None:
    print(f"{label:<14}{text}", flush=True)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _findings() -> Iterator[Row]:
    import torch

    from narrowbit._cli.kernel_checks import check_kernels
    from narrowbit._library import native

    cpu, cuda = native.cpu_info(), native.cuda_info()
    kernels = f"CPU and CUDA {_cuda_version(cuda['toolkit_version'])}" if cuda["built"] else "CPU"
    yield "core", f"{native.version()}, with {kernels} kernels"
    capped = cpu["active_isa"] != cpu["best_isa"]
    cap = f" (NARROWBIT_CPU_ISA caps it; {cpu['best_isa']} is available)" if capped else ""
    yield "cpu", f"{cpu['active_isa']}{cap}, {cpu['threads']} thread(s)"
    yield from (("cpu check", outcome) for outcome in check_kernels("cpu"))

    torch_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not cuda["devices"]:
        yield "gpu", _why_no_gpu(cuda, torch_gpus)
    for index, gpu in enumerate(cuda["devices"]):
        capability = f"compute capability {gpu['compute_capability'] / 10}"
        driver = f"driver for CUDA {_cuda_version(cuda['driver_version'])}"
        yield f"cuda:{index}", f"{gpu['name']}, {capability}, {driver}, kernels: {gpu['path']}"
        label = f"cuda:{index} check"
        if gpu["path"] == "unsupported":
            yield label, "skipped: the kernels need compute capability 8.0 or newer"
        elif index >= torch_gpus:
            yield label, "skipped: PyTorch cannot use this GPU; install its build for your driver"
        else:
            yield from ((label, outcome) for outcome in check_kernels(f"cuda:{index}"))


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _why_no_gpu(cuda: Any, torch_gpus: int) -> str:
    if cuda["built"]:
        return f"none in use: {cuda['problem']}"
    if torch_gpus:
        return f"PyTorch finds {torch_gpus}; for CUDA kernels, put nvcc on PATH and {_REBUILD}"
    return "none found"


def _fix(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        return "run `pip install 'torch>=2.10'`"
    if "NARROWBIT_" in str(error):
        return "correct or unset that environment variable"
    return f"check that `import torch` works and is 2.10 or newer, then {_REBUILD}"
