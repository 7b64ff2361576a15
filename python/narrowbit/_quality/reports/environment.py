"""The software and the hardware that a gate ran on."""

import contextlib
import importlib.metadata
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from narrowbit._quality.results import Case

_PACKAGES = ("narrowbit", "torch", "transformers")
_VISUAL_PACKAGES = ("diffusers", "torchvision", "torchmetrics", "pillow", "av")


@dataclass(frozen=True)
class Environment:
    versions: dict[str, str]
    devices: dict[str, str]  # the maker's name for "cpu" and for each GPU that was used

    def facts(self) -> list[tuple[str, str]]:
        return [*self.devices.items(), *self.versions.items()]


def describe_environment(cases: Sequence[Case]) -> Environment:
    is_visual = any(case.task != "text" for case in cases)
    versions = {}
    for package in _PACKAGES + (_VISUAL_PACKAGES if is_visual else ()):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    versions["python"] = platform.python_version()
    devices = {"cpu": _processor_name()}
    for device in dict.fromkeys(str(case.settings.get("device")) for case in cases):
        if name := _gpu_name(device):
            devices[device] = name
            versions["cuda"] = str(torch.version.cuda)
    return Environment(versions, devices)


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        listing = Path("/proc/cpuinfo").read_text(errors="replace")
        if found := re.search(r"^model name\s*: (.+)$", listing, re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()


def _gpu_name(device: str) -> str | None:
    """A case that could not be run may name a GPU that is absent, or that it left unusable."""
    found = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not found or int(found[1] or 0) >= torch.cuda.device_count():
        return None
    try:
        return str(torch.cuda.get_device_name(device))
    except RuntimeError:
        return None
