"""Pairs of pictures side by side, with a map of their difference."""

import base64
import io
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from narrowbit._quality.reports import tables
from narrowbit._quality.reports.page.charts import column_chart
from narrowbit._quality.reports.page.markup import Html, facts, note, table, tag
from narrowbit._quality.reports.wording import figure
from narrowbit._quality.results import Case, Sample

# Pictures are lossless, as a codec's artefacts would pass for the model's. So they are large.
_MOST_PICTURED = 12
# Below this width a browser's smoothing would hide the pixels that it enlarges.
_SMALL_WIDTH = 160
# A limit this many times the worst frame is not drawn, as it would flatten the plot.
_FLATTENING = 4
# Each step is four times the last, so one scale shows both rounding noise and a changed picture.
_COLOURS = {
    0: (0, 0, 0),
    3: (56, 24, 112),
    15: (184, 48, 104),
    63: (248, 144, 32),
    255: (255, 255, 208),
}


def samples_section(case: Case) -> Iterator[Html]:
    pictured = [
        sample
        for sample in tables.worst_samples(case)
        if sample.reference is not None or sample.candidate is not None or sample.frame_lpips
    ][:_MOST_PICTURED]
    is_all = len(pictured) == len(case.samples)
    if pictured:
        yield tag("h3", "Samples, worst first" if is_all else f"The worst {len(pictured)} samples")
        yield _legend()
        yield from (_sample(sample, case) for sample in pictured)
    if not is_all:
        yield tag("h3", f"All {len(case.samples)} samples")
        yield table(tables.sample_table(case))


def _sample(sample: Sample, case: Case) -> Html:
    labels = tables.score_labels(case)
    scores = [(labels[key], figure(score)) for key, score in sample.scores.items()]
    seed = [] if sample.seed is None else [("Seed", str(sample.seed))]
    parts = [
        tag("h4", sample.name or "(no prompt)"),
        facts(seed + scores),
        tag("div", *_figures(sample), class_="pictures"),
    ]
    if sample.frame_lpips:
        limit = next((metric.limit for metric in case.metrics if metric.key == "lpips"), None)
        parts += _frames(sample.frame_lpips, limit)
    return tag("article", *parts, class_="sample")


def _frames(scores: tuple[float, ...], limit: float | None) -> Iterator[Html]:
    worst = max(range(len(scores)), key=lambda index: tables.badness(scores[index]))
    names = [f"frame {index + 1}" for index in range(len(scores))]
    if limit is not None and limit > _FLATTENING * scores[worst]:
        limit = None
    yield note(
        f"LPIPS of each frame. The worst, pictured, is {names[worst]} at {figure(scores[worst])}.",
        "" if limit is None else " The dashed line is the limit on the mean.",
    )
    yield column_chart(scores, names, title="LPIPS of each frame", marked=[worst], limit=limit)


def _figures(sample: Sample) -> Iterator[Html]:
    reference, candidate = sample.reference, sample.candidate
    for caption, picture in (("Reference", reference), ("Candidate", candidate)):
        if picture is not None:
            yield _figure(caption, picture)
    if reference is not None and candidate is not None and reference.shape == candidate.shape:
        levels = np.abs(reference.astype(np.int16) - candidate).max(axis=-1).astype(np.uint8)
        yield _figure(f"Difference, max {levels.max()}", levels)


def _figure(caption: str, pixels: NDArray[np.uint8]) -> Html:
    """Takes RGB [height, width, 3], or levels of difference [height, width]."""
    # Whatever made the pictures has needed Pillow already.
    from PIL import Image

    picture = Image.fromarray(pixels)
    if pixels.ndim == 2:
        picture.putpalette(_palette())
    file = io.BytesIO()
    picture.save(file, "PNG")
    image = tag(
        "img",
        src=f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        alt=caption,
        width=picture.width,
        height=picture.height,
        class_="small" if picture.width < _SMALL_WIDTH else None,
    )
    return tag("figure", image, tag("figcaption", caption))


def _palette() -> bytes:
    places, stops = np.log1p(np.arange(256)), np.log1p(list(_COLOURS))
    channels = [np.interp(places, stops, values) for values in zip(*_COLOURS.values(), strict=True)]
    return np.stack(channels, axis=-1).round().astype(np.uint8).tobytes()


def _legend() -> Html:
    colours = ",".join(f"rgb{colour}" for colour in _COLOURS.values())
    ramp = tag("div", style=f"background:linear-gradient(to right,{colours})", class_="ramp")
    levels = tag("div", *(tag("span", str(level)) for level in _COLOURS), class_="levels")
    return tag(
        "div",
        note("A difference map shows each pixel's largest change in R, G or B, of 255."),
        tag("div", ramp, levels, class_="scale"),
        class_="legend",
    )
