"""Finds the ImageNet weights of the network that LPIPS looks through."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from narrowbit._checkpoint.files import Source
from narrowbit._quality.visual.extra import require

WEIGHTS_VARIABLE = "NARROWBIT_LPIPS_WEIGHTS"
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_FEATURES = "features."


@dataclass(frozen=True)
class Backbone:
    name: str  # torchvision's
    first_kernel: int
    least_side: int


BACKBONES = {"alex": Backbone("alexnet", 11, 31), "vgg": Backbone("vgg16", 3, 16)}


def backbone_features(
    backbone: str, source: str | os.PathLike[str] | None
) -> tuple[dict[str, Tensor], str]:
    """The tensors of torchvision's `features`, by their names there, and where they came from."""
    source = os.fspath(source or os.environ.get(WEIGHTS_VARIABLE, ""))
    name = BACKBONES[backbone].name
    tensors = _read(_find(name, source)) if source else _download(name)
    features = {
        key.removeprefix(_FEATURES): tensor.float()
        for key, tensor in tensors.items()
        if key.startswith(_FEATURES)
    }
    kernel = features["0.weight"].shape[-1] if "0.weight" in features else None
    for other, kind in BACKBONES.items():
        if kernel == kind.first_kernel and other != backbone:
            raise ValueError(
                f"{source} seems to hold {kind.name}, not {name}; choose the backbone {other!r}"
            )
    return features, source or "torchvision"


def _download(name: str) -> Mapping[str, Tensor]:
    weights = require("torchvision.models").get_model_weights(name).IMAGENET1K_V1
    try:
        tensors: Mapping[str, Tensor] = weights.get_state_dict(progress=False, check_hash=True)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"LPIPS needs {name}'s weights, which torchvision could not download ({error}); name "
            f"a file, folder or hub id with --backbone-weights or {WEIGHTS_VARIABLE}"
        ) from error
    return tensors


def _find(name: str, source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES)
        for start in (name, "model.", ""):
            fitting = [file for file in files if file.name.startswith(start)]
            if len(fitting) == 1:
                return fitting[0]
        found = f"several ({', '.join(file.name for file in files)})" if files else "none"
        raise FileNotFoundError(f"{source} needs one file of {name}'s weights, but has {found}")
    if path.suffix in _SUFFIXES or source.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"the backbone's weights {source} do not exist")
    try:
        file = Source(source).find("model.safetensors", explain_absence=True)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"the backbone's weights {source} are not a file or a folder, and the hub did not "
            f"provide them: {cause}"
        ) from error
    assert file is not None
    return file


def _read(file: Path) -> Mapping[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as stored:  # nine tenths of it are the classifier
                keys = stored.keys()
                return {key: stored.get_tensor(key) for key in keys if key.startswith(_FEATURES)}
        state = torch.load(file, map_location="cpu", weights_only=True)
        return {key: value for key, value in state.items() if isinstance(value, Tensor)}
    except OSError:
        raise
    except Exception as error:  # each format fails in ways of its own
        raise ValueError(
            f"{file} is not a safetensors file or a PyTorch state dict that can be read safely; "
            "one in the format of before PyTorch 1.6 needs to be saved again"
        ) from error
