"""LPIPS v0.1: torchmetrics' network, with a backbone of the user's choice."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from narrowbit._quality.results import Setting
from narrowbit._quality.visual.backbones import BACKBONES, backbone_features
from narrowbit._quality.visual.extra import require
from narrowbit._quality.visual.frames import Frames, as_bytes, as_clip, as_floats, is_clip, size_of

PICTURE_SIDE = 256
_EPSILON = 1e-8  # as in torchmetrics


class Lpips:
    """Pictures are first resized as vllm-omni does it, unless `full_resolution`; clips never."""

    def __init__(
        self, backbone: str, weights: str | os.PathLike[str] | None, full_resolution: bool
    ) -> None:
        self.device = torch.device("cpu")
        self._backbone, self._is_resizing = backbone, not full_resolution
        features, source = backbone_features(backbone, weights)
        self._network: Any = _network(backbone, features, source)
        digest = hashlib.sha256()
        for tensor in self._network.get_submodule("net").parameters():
            digest.update(tensor.numpy().tobytes())
        self._weights = f"{source} (SHA-256 {digest.hexdigest()[:12]})"
        self._network.to(memory_format=torch.channels_last)  # a third faster on a CPU

    def to(self, device: str | torch.device) -> Self:
        self.device = torch.device(device)
        self._network.to(device)
        return self

    def settings(self, of_clips: bool) -> dict[str, Setting]:
        size = f"{PICTURE_SIDE}x{PICTURE_SIDE}" if self._is_resizing and not of_clips else "full"
        return {"backbone": self._backbone, "backbone_weights": self._weights, "lpips_size": size}

    def check_size(self, frames: Frames, name: str) -> None:
        least = BACKBONES[self._backbone].least_side
        if (is_clip(frames) or not self._is_resizing) and min(frames.shape[-3:-1]) < least:
            raise ValueError(
                f"{name} is {size_of(frames)}, but LPIPS with {self._backbone} needs {least} "
                "pixels each way"
            )

    def __call__(self, reference: Frames, *others: Frames) -> list[list[float]]:
        """For each of `others`, the distance of each frame. Memory does not grow with frames."""
        clips = [reference, *others]
        if self._is_resizing and not is_clip(reference):
            clips = [_resized(picture) for picture in clips]
        distances = []
        with true_float32(self.device):
            for first, *rest in zip(*map(as_clip, clips), strict=True):
                features = self._features(first)
                distances += [self._distance(features, self._features(other)) for other in rest]
        return torch.stack(distances).view(-1, len(others)).T.tolist()

    def _features(self, picture: Frames) -> list[Tensor]:
        """Each layer's activations, of unit length at each position."""
        scaled = self._network.scaling_layer(2 * on_device(picture, self.device) - 1)
        layers = self._network.net(scaled.clone(memory_format=torch.channels_last))
        return [x * (x.square().sum(1, keepdim=True) + _EPSILON).rsqrt() for x in layers]

    def _distance(self, first: list[Tensor], second: list[Tensor]) -> Tensor:
        layers = zip(self._network.lins, first, second, strict=True)
        return torch.stack([head((a - b).square()).mean() for head, a, b in layers]).sum()


def on_device(picture: Frames, device: torch.device) -> Tensor:
    """[1, 3, height, width] in [0, 1]."""
    return torch.from_numpy(as_floats(picture)).to(device).permute(2, 0, 1)[None]


@contextlib.contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """By default cuDNN rounds a convolution's operands to 11 bits."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        convolutions.fp32_precision = previous


def _resized(picture: Frames) -> Frames:
    pillow = require("PIL.Image")
    image = pillow.fromarray(as_bytes(picture))
    return np.asarray(image.resize((PICTURE_SIDE, PICTURE_SIDE), pillow.Resampling.BILINEAR))


def _network(backbone: str, features: dict[str, Tensor], source: str) -> nn.Module:
    require("torchvision")
    # Its public wrappers always download the backbone.
    package = require("torchmetrics.functional.image.lpips")
    with torch.device("meta"):  # or it spends seconds on a random classifier
        network: nn.Module = package._LPIPS(pretrained=False, net=backbone, pnet_rand=True)
    network.scaling_layer = package.ScalingLayer()
    heads_file = Path(package.__file__).with_name("lpips_models") / f"{backbone}.pth"
    # Newer PyTorch reads its old format only unrestricted. It is as trusted as the package's code.
    state = torch.load(heads_file, map_location="cpu", weights_only=False)

    for name, wanted in network.get_submodule("net").state_dict().items():
        key = name.partition(".")[2]  # it shares out `features` between slices
        tensor = features.get(key)
        if tensor is None or tensor.shape != wanted.shape:
            raise ValueError(
                f"{source} does not hold torchvision's {BACKBONES[backbone].name}: it needs a "
                f"tensor features.{key} of shape {list(wanted.shape)}"
            )
        # A dead layer would call any two pictures equal.
        if not tensor.isfinite().all() or (tensor.dim() > 1 and not tensor.any()):
            raise ValueError(f"{source}: tensor features.{key} is all zero, or not finite")
        state[f"net.{name}"] = tensor
    network.load_state_dict(state, strict=False, assign=True)  # each head has a second name
    if any(tensor.is_meta for tensor in network.parameters()):
        raise ImportError("this release of torchmetrics stores the LPIPS heads in an unknown way")
    return network.float().eval().requires_grad_(False)
