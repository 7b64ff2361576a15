"""Video files, and the 16-bit colour pictures that Pillow would cut to 8 bits, through PyAV."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowbit._quality.visual.extra import require

# The container is always named: left to guess, FFmpeg would follow a playlist to other files.
CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm", ".avi": "avi"}
# The codec, its pixel format and its options.
ENCODINGS: dict[str, tuple[str, str, dict[str, str]]] = {
    ".mp4": ("libx264", "yuv420p", {"crf": "17"}),
    ".webm": ("libvpx-vp9", "yuv420p", {"crf": "20", "b": "0"}),
    ".mkv": ("ffv1", "bgr0", {}),
}


def read_clip(path: Path) -> NDArray[Any]:
    """Every frame, upright, with 8 or 16 bits a value."""
    av = require("av")
    with path.open("rb") as file:
        try:
            with av.open(file, format=CONTAINERS[path.suffix.lower()]) as container:
                decoded = container.decode(video=0) if container.streams.video else ()
                frames = [np.rot90(_pixels(one), round(one.rotation / 90)) for one in decoded]
        except (av.FFmpegError, OSError) as error:
            raise ValueError(f"{path} is not a readable clip: {error.strerror}") from error
    if not frames:
        raise ValueError(f"{path} holds no video frames")
    if len({frame.shape for frame in frames}) > 1:
        raise ValueError(f"the frames of {path} differ in size")
    return np.stack(frames)


def read_deep_picture(path: Path, image_format: str) -> NDArray[Any]:
    """A PNG or a TIFF as it is stored, whichever way up that is."""
    av = require("av")
    try:
        decoder = av.CodecContext.create(image_format.lower(), "r")
        (frame,) = decoder.decode(av.Packet(path.read_bytes())) + decoder.decode(None)
    except av.FFmpegError as error:
        raise ValueError(f"{path} is not a readable picture: {error.strerror}") from error
    return _pixels(frame)


def _pixels(frame: Any) -> NDArray[Any]:
    components = frame.format.components
    has_alpha = any(component.is_alpha for component in components)
    is_deep = components[0].bits > 8
    layout = (("rgb24", "rgba"), ("rgb48le", "rgba64le"))[is_deep][has_alpha]
    return np.asarray(frame.to_ndarray(format=layout))


def encode_clip(frames: NDArray[np.uint8], suffix: str, fps: int) -> bytes:
    av = require("av")
    codec, layout, options = ENCODINGS[suffix]
    height, width = frames.shape[1:3]
    if layout == "yuv420p" and (height % 2 or width % 2):
        layout = "yuv444p"  # fewer players take it, but it needs no even size
    encoded = io.BytesIO()
    with av.open(encoded, "w", format=CONTAINERS[suffix]) as container:
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.width, stream.height, stream.pix_fmt = width, height, layout
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return encoded.getvalue()
