"""The plot and the maps of a tuned plan, read back against their own axes."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

from narrowbit._quality.reports import Report
from narrowbit._quality.results import Metric
from narrowbit._quality.tuning_results import PlanPoint, Sensitivity


@pytest.fixture
def page(tuned_case, tuning, saved, from_html):
    def render(metrics=tuned_case.metrics, **changes):
        case = replace(tuned_case, metrics=metrics, tuning=replace(tuning, **changes))
        return from_html(saved(Report([case]), ".html"))

    return render


def share(text):
    return float(re.search(r"([-\d.]+)%", text)[1]) / 100


def on_log_axis(ticks, place):
    """Evenly spaced ticks, the first of which is the origin."""
    places = np.linspace(0, 1, len(ticks))
    return ticks[0] + 10 ** np.interp(place, places[1:], np.log10(np.array(ticks[1:]) - ticks[0]))


class Plot:
    def __init__(self, document):
        (self.root,) = document.all("div", "plot")
        self.across = [float(span.text) for span in self.root.all("div", "axis")[0].children]
        self.up = [float(span.text) for span in self.root.all("div", "ticks")[0].children][::-1]

    def read(self, x, y):
        value = self.up[0] if y == 1 else on_log_axis(self.up, 1 - y)
        return pytest.approx((np.interp(x, (0, 1), (self.across[0], self.across[-1])), value), 1e-3)

    def marks(self, style):
        placed = (svg for svg in self.root.all("svg") if "x" in svg and svg.all("path", style))
        return [self.read(share(svg["x"]), share(svg["y"])) for svg in placed]

    def line(self, style):
        (line,) = self.root.all("line", style)
        return line


def titles(element):
    return [title.text for title in element.all("title")]


def test_every_plan_lies_where_the_axes_say(page, tuning):
    plot = Plot(page(max_bytes=320_000_000))
    assert plot.marks("unquantized") == [(270, 0)]
    assert plot.marks("searched") == [(125, 0.07), (140, 0.03)]
    assert plot.marks("gated") == [(140, 0.06)]
    assert plot.marks("chosen") == [(162, 0.0123)]
    corners = (point.split(",") for point in plot.root.all("polyline")[0]["points"].split())
    assert [plot.read(float(x), float(y)) for x, y in corners] == [
        (plan.weight_bytes / 1e6, plan.value) for plan in tuning.estimates
    ]
    assert plot.read(share(plot.line("budget")["x1"]), share(plot.line("limit")["y1"])) == (
        320,
        0.05,
    )


def test_a_ratio_starts_at_one_and_speed_is_plotted_in_time(page):
    document = page(
        (Metric("perplexity_ratio", "Perplexity ratio", 1.02, limit=1.0001),),
        goal="speed",
        metric="perplexity_ratio",
        max_bytes=500,
        float_model=PlanPoint(900, 0.04, 1.0),
        estimates=(),
        searched=(PlanPoint(500, 0.03, 0.998), PlanPoint(200, 0.01, 3.0)),
        gated=(PlanPoint(400, 0.025, 1.02),),
    )
    plot = Plot(document)
    assert plot.up == [1, 1.0001, 1.001, 1.01, 1.1, 2, 11]
    assert plot.marks("searched") == [(30, 1), (10, 3)]
    assert plot.marks("chosen") == [(25, 1.02)]
    assert not plot.root.all("line", "budget")
    assert "Layer time, ms" in plot.root.text
    assert "Closest plan" in document.text


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_odd_values_stay_on_the_page(page, value):
    plans = (PlanPoint(270_000_000, None, value),)
    part = Sensitivity("layers", ("h.0.fc",), {"int8": value}, "int8")
    document = page((), estimates=plans, searched=(), gated=plans, sensitivities=(part,))
    plot = Plot(document)
    style, height = ("chosen", 0) if value == 0 else ("broken", plot.up[-1])
    assert plot.marks(style) == [(270, height)]
    assert len(document.all("div", "map")[0].all("rect", "unknown")) == (value != 0)
    assert not any(re.search("nan|inf", str(dict(shape))) for shape in plot.root.all())


def test_a_cell_has_the_colour_of_its_harm_on_the_legend(page):
    document = page()
    ticks = [float(span.text) for span in document.all("div", "levels")[0].children]
    int4, int8, chosen = document.all("div", "maps")
    names = [name.text for name in int4.all("span", "name")]
    assert names == ["model.layers", "self_attn.{q_proj,k_proj,v_proj}", "mlp.down_proj"]
    harms = [on_log_axis(ticks, share(cell["style"])) for cell in int4.all("rect")]
    assert harms == pytest.approx([1e-4, 1e-3, 1e-2, 2e-4, 2e-3, 2e-2], rel=0.01)
    assert "model.layers.1.self_attn (attention): 0.000100" in titles(int8)
    assert titles(int8.all("ul", "loose")[0]) == ["lm_head: 0.00500"]
    meanings = {item.all("rect")[0]["class"]: item.text for item in chosen.all("ul")[0].children}
    schemes = [meanings[cell["class"]] for cell in chosen.all("rect") if cell.text]
    assert schemes == ["int4"] * 3 + ["int8"] * 3 + ["int4", "int4", "int8", "float"]


@pytest.mark.parametrize("count", [2, 30, 126])
def test_a_cell_lies_under_its_block_though_others_are_missing(page, count):
    parts = tuple(
        Sensitivity("layers", (f"h.{block}.fc",), {"int4": 0.1} if block else {}, "float")
        for block in range(count)
    )
    grid = page(sensitivities=parts).all("div", "map")[0]
    centres = {c.text: share(c["x"]) + share(c["width"]) / 2 for c in grid.all("rect")}
    _, *labels = grid.all("div", "axis")[0].children
    assert len(centres) == count - 1
    assert 1 <= len(labels) <= 10
    for label in labels:
        assert centres[f"h.{label.text}.fc: 0.1000"] == pytest.approx(share(label["style"]), 1e-3)


def test_experts_share_their_block_and_none_is_hidden(page):
    names = (f"h.0.experts.{expert}.fc" for expert in range(4))
    parts = tuple(Sensitivity("layers", (name,), {"int8": 0.1}, "int8") for name in names)
    (row,) = page(sensitivities=parts).all("div", "map")[0].all("svg")
    spans = [(share(cell["x"]), share(cell["width"])) for cell in row.children]
    assert spans == [(0, 0.25), (0.25, 0.25), (0.5, 0.25), (0.75, 0.25)]
