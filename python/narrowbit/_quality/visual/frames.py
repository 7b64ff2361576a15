"""Pictures and clips in memory, and how arrays of any layout and range become them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# RGB, [height, width, 3] or [frames, height, width, 3]. White is 1.0, or an integer type's maximum.
Frames = NDArray[Any]
ValueRange = tuple[float, float]

_CHANNELS = (1, 2, 3, 4)  # grey or RGB, without or with alpha
_CUSTOMARY_RANGES = ((0, 1), (-1, 1), (0, 255))
_ROUNDING = 1e-3  # of the range, by which values may pass its ends


def is_clip(frames: Frames) -> bool:
    return frames.ndim == 4


def as_clip(frames: Frames) -> Frames:
    return frames if is_clip(frames) else frames[None]


def size_of(frames: Frames) -> str:
    return f"{frames.shape[-2]}x{frames.shape[-3]}"


def white_of(frames: Frames) -> int:
    return int(np.iinfo(frames.dtype).max) if frames.dtype.kind == "u" else 1


def as_floats(frames: Frames) -> NDArray[np.float32]:
    return np.divide(frames, white_of(frames), dtype=np.float32)


def as_bytes(frames: Frames) -> NDArray[np.uint8]:
    """NaN becomes black."""
    if frames.dtype == np.uint8:
        return frames
    return np.asarray((np.nan_to_num(as_floats(frames)).clip(0, 1) * 255).round(), np.uint8)


def channels_last(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.ndim == 5 and len(array) == 1:  # a batch of one clip
        array = array[0]
    if array.size and array.ndim == 2:
        return array[..., None]
    if array.size and array.ndim in (3, 4):
        if array.shape[-1] in _CHANNELS:
            return array
        if array.shape[-3] in _CHANNELS:
            return np.moveaxis(array, -3, -1)
    raise ValueError(
        f"{name} has shape {list(array.shape)}, but needs [height, width], [height, width, "
        "channels] or [channels, height, width], with frames in front for a clip"
    )


def as_rgb(frames: Frames) -> Frames:
    """Repeats grey, and lays what is transparent over white."""
    if frames.shape[-1] in (2, 4):
        frames, alpha = frames[..., :-1], frames[..., -1:]
        if not (alpha == white_of(alpha)).all():
            frames = 1 - as_floats(alpha) * (1 - as_floats(frames))
    return frames if frames.shape[-1] == 3 else frames.repeat(3, axis=-1)


def from_range(array: NDArray[Any], value_range: ValueRange | None, name: str) -> Frames:
    """Maps the range to [0, 1]. Inf becomes NaN, and NaN stays, for the gate to fail."""
    if array.dtype.kind not in "fiu":
        raise ValueError(f"{name} holds {array.dtype}, but needs to hold real numbers")
    values = array.astype(np.float32)
    values[np.isinf(values)] = np.nan
    least, most = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    found = f"{name} holds {array.dtype} values from {least:g} to {most:g}"
    if value_range is None:
        raise ValueError(f"{found}; state its value range, such as (0, 1), (-1, 1) or (0, 255)")
    low, high = value_range
    slack = _ROUNDING * (high - low)
    if least < low - slack or most > high + slack:
        raise ValueError(f"{found}, outside the stated value range ({low:g}, {high:g})")
    # Too wide a range would lower the contrast, and with it the score.
    for start, end in _CUSTOMARY_RANGES:
        if low <= start <= least < most <= end <= high and (start, end) != value_range:
            raise ValueError(
                f"{found}, which suggests the value range ({start}, {end}) and not the stated "
                f"({low:g}, {high:g}); if that is right after all, rescale it to (0, 1)"
            )
    values -= low
    values /= high - low
    return values.clip(0, 1, out=values)
