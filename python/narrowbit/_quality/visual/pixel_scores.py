"""PSNR, SSIM and flicker, at full resolution and a frame at a time."""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from narrowbit._quality.visual.frames import Frames, as_clip
from narrowbit._quality.visual.lpips import on_device, true_float32

SSIM_WINDOW = 11
HIGHEST_PSNR = 100.0  # stands for the infinity of equal pictures, so that a mean stays a number
_SIGMA = 1.5
_C1, _C2 = 0.01**2, 0.03**2


def pixel_scores(reference: Frames, candidate: Frames, device: torch.device) -> dict[str, float]:
    """With two frames or more there is `flicker`: how much the error moves from one to the next."""
    squares, similarities, moves = [], [], []
    previous = None
    with true_float32(device):
        for frames in zip(as_clip(reference), as_clip(candidate), strict=True):
            first, second = (on_device(frame, device) for frame in frames)
            error = second - first
            squares.append(error.square().mean())
            similarities.append(_ssim(first, second))
            if previous is not None:
                moves.append((error - previous).abs().mean())
            previous = error
    psnr = -10 * math.log10(max(_mean(squares), 10 ** (-HIGHEST_PSNR / 10)))
    scores = {"psnr": psnr, "ssim": _mean(similarities)}
    return scores | {"flicker": _mean(moves)} if moves else scores


def _mean(values: list[Tensor]) -> float:
    return float(torch.stack(values).double().mean())


def _ssim(first: Tensor, second: Tensor) -> Tensor:
    """Wang et al. (2004), over each channel and every whole window."""
    x, y = first - 0.5, second - 0.5  # centred, so that the variances lose fewer bits
    maps = torch.cat([x, y, x * x + y * y, x * y], dim=1)
    mean_x, mean_y, squares, product = _blurred(maps).chunk(4, dim=1)
    variances = squares - (mean_x**2 + mean_y**2)
    covariance = product - mean_x * mean_y
    mean_x, mean_y = mean_x + 0.5, mean_y + 0.5
    luminance = (2 * mean_x * mean_y + _C1) / (mean_x**2 + mean_y**2 + _C1)
    return (luminance * (2 * covariance + _C2) / (variances + _C2)).mean()


def _blurred(maps: Tensor) -> Tensor:
    offsets = torch.arange(SSIM_WINDOW, dtype=maps.dtype, device=maps.device) - SSIM_WINDOW // 2
    count = maps.shape[1]
    taps = (-(offsets**2) / (2 * _SIGMA**2)).softmax(0).repeat(count, 1, 1, 1)
    return conv2d(conv2d(maps, taps, groups=count), taps.mT, groups=count)
