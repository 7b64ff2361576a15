import base64
import dataclasses
import io
import math

import numpy as np
import pytest

from narrowbit._quality.reports import Report
from narrowbit._quality.results import LayerError, Passage, Sample

Image = pytest.importorskip("PIL.Image")


@pytest.fixture
def page(saved, from_html):
    return lambda case, **changes: from_html(
        saved(Report([dataclasses.replace(case, **changes)]), ".html")
    )


def pictures(document):
    encoded = (image["src"].removeprefix("data:image/png;base64,") for image in document.all("img"))
    return [Image.open(io.BytesIO(base64.b64decode(data, validate=True))) for data in encoded]


def columns(chart):
    """The columns from left to right, each with the value that a reader takes from the axis."""
    top = float(chart.all("div", "ticks")[0].children[0].text)
    ordered = sorted(chart.all("rect"), key=lambda column: float(column["x"][:-1]))
    return ordered, [top * float(column["height"][:-1]) / 100 for column in ordered]


def test_the_page_loads_and_runs_nothing(suite, saved, from_html):
    document = from_html(saved(suite, ".html"))
    elements = document.all()
    assert not {"script", "link", "iframe", "object", "a"} & {element.tag for element in elements}
    sources = [element["src"] for element in elements if "src" in element]
    assert len(sources) == 6
    assert all(source.startswith("data:") for source in sources)
    style = document.all("style")[0].text
    assert ".chart" in style
    assert "url(" not in style
    assert "@import" not in style


def test_pictures_are_exact_and_the_worst_come_first(image_case, page):
    shown = pictures(page(image_case))
    worst = image_case.samples[1]
    np.testing.assert_array_equal(shown[0], worst.reference)
    np.testing.assert_array_equal(shown[1], worst.candidate)
    np.testing.assert_array_equal(shown[3], image_case.samples[0].reference)


def test_the_difference_map_brightens_with_a_change_either_way(image_case, page):
    black = np.zeros((1, 256, 3), np.uint8)
    ramp = black.copy()
    ramp[0, :, 2] = np.arange(256)
    samples = tuple(Sample("", 0, {}, (), *pair) for pair in ((black, ramp), (ramp, black)))
    maps = pictures(page(image_case, samples=samples))[2::3]
    up, down = (np.asarray(picture.convert("L"), dtype=int)[0] for picture in maps)
    np.testing.assert_array_equal(up, down)
    assert up[0] == 0
    assert up[0] < up[1] < up[4] < up[16] < up[64] < up[255]


def test_samples_beyond_the_pictured_ones_are_still_listed(image_case, page):
    first = image_case.samples[0]
    samples = [
        dataclasses.replace(first, name=f"n{i}", scores={"lpips": i / 50}) for i in range(30)
    ]
    samples.append(Sample("unpictured", None, {"lpips": math.nan}))
    document = page(image_case, samples=tuple(samples))
    assert [title.text for title in document.all("h4")] == [f"n{i}" for i in range(29, 17, -1)]
    assert {cell.text for cell in document.all("td", "name")} == {s.name for s in samples}


def test_a_clip_plots_each_frame_against_the_limit(image_case, page):
    frames = (0.05, 0.1, 0.35, 0.15, 0.0)
    clip = dataclasses.replace(image_case.samples[0], frame_lpips=frames)
    document = page(image_case, task="video", samples=(clip,))
    (chart,) = document.all("div", "chart")
    drawn, values = columns(chart)
    assert values == pytest.approx(frames, abs=1e-5)
    assert [column["class"] == "marked" for column in drawn] == [False, False, True, False, False]
    assert chart.all("line", "limit")[0]["y1"] == "50.000%"  # 0.2, on an axis to 0.4
    assert "frame 3 at 0.3500" in document.text


def test_a_distant_limit_does_not_flatten_the_frames(image_case, page):
    clip = dataclasses.replace(image_case.samples[0], frame_lpips=(0.001, 0.002))
    document = page(image_case, task="video", samples=(clip,))
    assert [column["height"] for column in columns(document)[0]] == ["50.000%", "100.000%"]
    assert not document.all("line", "limit")


def test_tokens_are_shaded_by_their_kl(text_case, page):
    passage = Passage("Once", (" upon", " a", "\n", " time"), (0.0, 0.05, 2.0, math.nan))
    (text,) = page(text_case, passages=(passage,)).all("p", "tokens")
    assert [(span.text, span["class"]) for span in text.children] == [
        ("Once", "context"),
        (" upon", "kl0"),
        (" a", "kl2"),
        ("↵", "kl5"),
        (" time", "kl6"),
    ]


def test_a_few_layers_each_get_a_named_bar(text_case, page):
    (bars,) = page(text_case).all("div", "bars")
    assert [name.text for name in bars.all("span", "name")] == [
        f"{layer.name} int8" for layer in text_case.layers
    ]
    widths = [bar["style"] for bar in bars.all("span", "plain")]
    assert widths == [f"width:{share}.000%" for share in (20, 40, 60, 80, 100)]


@pytest.mark.parametrize(("count", "scale"), [(17, 0), (40, 1e-7), (500, 0.03), (500, 2500)])
def test_many_layers_are_all_plotted_and_the_worst_named(text_case, page, count, scale):
    errors = scale * np.random.default_rng(0).random(count)
    errors[7] = math.nan
    layers = tuple(LayerError(f"block.{i}", "fp8", error) for i, error in enumerate(errors))
    document = page(text_case, layers=layers)
    drawn, values = columns(document.all("div", "chart")[0])
    assert np.delete(values, 7) == pytest.approx(np.delete(errors, 7), abs=scale * 1e-4)
    assert drawn[7]["class"] == "broken"
    worst = [7, *np.argsort(-errors, kind="stable")][: min(10, count // 4)]
    assert [name.text for name in document.all("span", "name")] == [f"block.{i} fp8" for i in worst]
