"""The gate on pictures and clips that exist already."""

from collections.abc import Iterator
from typing import Any

from narrowbit._calibration import Progress
from narrowbit._device import choose_device
from narrowbit._quality.results import Case
from narrowbit._quality.visual.frames import (
    Frames,
    ValueRange,
    as_clip,
    as_rgb,
    from_range,
    is_clip,
    white_of,
)
from narrowbit._quality.visual.lpips import Lpips
from narrowbit._quality.visual.media import Pixels, read_pixels
from narrowbit._quality.visual.pairing import name_of, pairs_of
from narrowbit._quality.visual.scoreboard import Scoreboard, check_shapes


def gate_media(
    reference: Any,
    candidate: Any,
    *,
    value_range: ValueRange | None = None,
    limit: float | None = None,
    backbone: str = "alex",
    backbone_weights: str | None = None,
    full_resolution: bool = False,
    task: str | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> Case:
    """Compares two pictures, two clips, or two folders of either, a pair at a time.

    Several frames are a clip, unless `task` is "image", which makes them a batch of pictures.
    """
    pairs = pairs_of(reference, candidate)
    board = None
    for done, (name, sources) in enumerate(pairs.items(), 1):
        for part, *frames in _parts(name, *_read_pair(sources, value_range, task), task):
            if board is None:  # only now, so that bad input does not wait for a download
                lpips = Lpips(backbone, backbone_weights, full_resolution)
                board = Scoreboard(lpips.to(choose_device(device)), limit)
            board.add(part, None, *frames)
        if progress is not None:
            progress("Scoring", done, len(pairs))
    assert board is not None
    names = name_of(reference, "reference"), name_of(candidate, "candidate")
    return board.case(*names, {"value_range": str(value_range)} if value_range else {})


def _read_pair(
    sources: tuple[Any, Any], stated: ValueRange | None, task: str | None
) -> tuple[Frames, Frames]:
    first = read_pixels(sources[0], name_of(sources[0], "reference"))
    second = read_pixels(sources[1], name_of(sources[1], "candidate"))
    own = 0, white_of(first.array)
    if first.has_own_range and second.has_own_range and stated not in (None, own):
        raise ValueError(
            f"{first.name} holds {first.array.dtype} values, whose range is {own} and not the "
            "stated value range; it needs none"
        )
    frames = _frames_of(first, stated, task), _frames_of(second, stated, task)
    check_shapes(*frames, first.name, second.name)
    return frames


def _frames_of(pixels: Pixels, stated: ValueRange | None, task: str | None) -> Frames:
    array = pixels.array if pixels.has_own_range else from_range(pixels.array, stated, pixels.name)
    clip = as_clip(as_rgb(array))
    return clip if task == "video" or len(clip) > 1 else clip[0]


def _parts(
    name: str, reference: Frames, candidate: Frames, task: str | None
) -> Iterator[tuple[str, Frames, Frames]]:
    if task == "image" and is_clip(reference):
        for index, pictures in enumerate(zip(reference, candidate, strict=True)):
            yield f"{name} [{index}]", *pictures
    else:
        yield name, reference, candidate
