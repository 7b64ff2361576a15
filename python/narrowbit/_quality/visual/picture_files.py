"""Pictures and animations, through Pillow."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowbit._quality.visual.clip_files import read_deep_picture
from narrowbit._quality.visual.extra import require

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif")
_ORIENTATION_TAG = 0x0112
# For each of its values: whether to mirror, and then the quarter turns anticlockwise.
_TO_UPRIGHT = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}


def read_picture(path: Path) -> NDArray[Any]:
    """As `pixels_of`. An animation has its frames in front."""
    pillow = require("PIL.Image")
    with path.open("rb") as file:
        try:
            with pillow.open(file) as image:
                # The further pictures in a camera's JPEG are previews and depth maps.
                count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
                if _is_deep_colour(image) and count == 1:
                    orientation = image.getexif().get(_ORIENTATION_TAG)
                    return _upright(read_deep_picture(path, image.format), orientation)
                frames = []
                for index in range(count):
                    image.seek(index)
                    frames.append(pixels_of(image))
        except pillow.UnidentifiedImageError as error:
            raise ValueError(f"{path} is not a picture in a known format") from error
        except (OSError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
            raise ValueError(f"{path} is not a readable picture: {error}") from error
    return frames[0] if count == 1 else stacked(frames, str(path))


def pixels_of(image: Any) -> NDArray[Any]:
    """Upright [height, width, channels]: RGBA bytes, or grey of more than 8 bits."""
    image.load()  # which turns a TIFF upright, and drops its tag
    if image.mode.startswith("I;16"):
        pixels = np.array(image).astype(np.uint16)[..., None]
    elif image.mode in ("I", "F"):
        pixels = np.array(image)[..., None]
    else:
        pixels = np.array(image.convert("RGBA"))
    return _upright(pixels, image.getexif().get(_ORIENTATION_TAG))


def stacked(frames: list[NDArray[Any]], name: str) -> NDArray[Any]:
    if len({(frame.shape, frame.dtype) for frame in frames}) > 1:
        raise ValueError(f"the frames of {name} differ in size or in type")
    return np.stack(frames)


def _is_deep_colour(image: Any) -> bool:
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return False
    return any(";16" in str(tile.args) for tile in image.tile)


def _upright(pixels: NDArray[Any], orientation: int | None) -> NDArray[Any]:
    is_mirrored, turns = _TO_UPRIGHT.get(orientation or 1, (0, 0))
    return np.rot90(pixels[:, ::-1] if is_mirrored else pixels, turns)
