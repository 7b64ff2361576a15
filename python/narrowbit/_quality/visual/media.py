"""Reads a picture or a clip from a file or an object, and writes one to a file."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from narrowbit._atomic_file import check_writable, write_atomically
from narrowbit._quality.visual.clip_files import CONTAINERS, ENCODINGS, encode_clip, read_clip
from narrowbit._quality.visual.extra import require
from narrowbit._quality.visual.frames import Frames, as_bytes, channels_last, is_clip
from narrowbit._quality.visual.picture_files import (
    PICTURE_SUFFIXES,
    pixels_of,
    read_picture,
    stacked,
)

SUFFIXES = (*PICTURE_SUFFIXES, *CONTAINERS, ".npy")
_WRITTEN_PICTURES = (".png", ".jpg", ".jpeg", ".webp")
_WRITTEN_CLIPS = (*ENCODINGS, ".gif")


@dataclass(frozen=True)
class Pixels:
    """Values as they were stored, channels last."""

    name: str
    array: NDArray[Any]
    has_own_range: bool  # that of its integer type


def is_pillow_image(source: object) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(source).__mro__)


def read_pixels(source: Any, name: str) -> Pixels:
    """`source` is a path, a Pillow image, an array, a tensor, or a list of frames."""
    if isinstance(source, list | tuple):
        frames = [read_pixels(frame, name) for frame in source]
        array = channels_last(stacked([frame.array for frame in frames], name), name)
        return Pixels(name, array, all(frame.has_own_range for frame in frames))
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.suffix.lower() == ".npy":
            return read_pixels(_read_array(path), name)
        array = (read_clip if path.suffix.lower() in CONTAINERS else read_picture)(path)
    elif is_pillow_image(source):
        if getattr(source, "is_animated", False) and source.format != "MPO":
            raise ValueError(f"{name} is an animation; give its path, or a list of its frames")
        array = pixels_of(source)
    else:
        if isinstance(source, torch.Tensor):
            source = source.detach().cpu()
            source = (source.float() if source.is_floating_point() else source).numpy()
        # Wider integers may hold 8, 10, 12 or 16 bits.
        return Pixels(name, channels_last(source, name), source.dtype == np.uint8)
    return Pixels(name, array, array.dtype.kind == "u")


def _read_array(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"{path} is not a readable array: {error}") from error


def check_destination(path: str | os.PathLike[str], is_clip: bool) -> None:
    """Raises what `write_media` would, before the time to render is spent."""
    path = Path(path)
    suffixes = _WRITTEN_CLIPS if is_clip else _WRITTEN_PICTURES
    if path.suffix.lower() not in suffixes:
        kind = "a clip" if is_clip else "a picture"
        raise ValueError(f"{path} needs to end in one of {', '.join(suffixes)} to hold {kind}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"folder {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written")
    check_writable("clip" if is_clip else "picture", path)
    require("av" if path.suffix.lower() in ENCODINGS else "PIL.Image")


def write_media(path: str | os.PathLike[str], frames: Frames, fps: int = 16) -> None:
    """The suffix chooses the format. PNG, WebP and .mkv lose nothing of 8-bit values."""
    check_destination(path, is_clip(frames))
    if not np.isfinite(frames).all():
        raise ValueError(f"the output holds NaN or inf, so {path} was not written")
    suffix, pixels = Path(path).suffix.lower(), as_bytes(frames)
    if suffix in ENCODINGS:
        write_atomically("clip", path, encode_clip(pixels, suffix, fps))
        return
    pillow, encoded = require("PIL.Image"), io.BytesIO()
    if is_clip(frames):
        first, *others = map(pillow.fromarray, pixels)
        first.save(encoded, "GIF", save_all=True, append_images=others, duration=1000 / fps, loop=0)
    else:
        image_format = pillow.registered_extensions()[suffix]
        pillow.fromarray(pixels).save(encoded, image_format, quality=95, lossless=True)
    write_atomically("clip" if is_clip(frames) else "picture", path, encoded.getvalue())
