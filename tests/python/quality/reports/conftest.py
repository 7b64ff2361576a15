"""Made-up findings, since a report only draws what it is given, and parsers for the result."""

import dataclasses
from html.parser import HTMLParser

import numpy as np
import pytest

from narrowbit._quality.reports import Report
from narrowbit._quality.results import Case, Cost, LayerError, Metric, Passage, Sample
from narrowbit._quality.tuning_results import PlanPoint, Sensitivity, Tuning

GB = 10**9


@pytest.fixture
def text_case():
    return Case(
        "smol_int8",
        "text",
        "org/smol",
        "smol-int8",
        metrics=(
            Metric("perplexity_ratio", "Perplexity ratio", 1.01234, (1.0051, 1.0198)),
            Metric("kl_mean", "KL mean", 0.0123, (0.0101, 0.0152), worst=1.75, limit=0.05),
            Metric("top1_agreement", "Top-1 agreement", 0.9412, (0.9305, 0.9533)),
        ),
        settings={"device": "cpu", "seed": 1729, "tokens": 8192},
        reference_cost=Cost(12.5, 4 * GB, 2 * GB, 655.4),
        candidate_cost=Cost(5.0, 3 * GB, GB, 1638.4),
        passages=(Passage("The capital of", (" France", " is", " Paris"), (0.001, 0.05, 1.75)),),
        layers=tuple(LayerError(f"layers.{i}.mlp", "int8", 0.01 * (i + 1)) for i in range(5)),
    )


@pytest.fixture
def image_case():
    pictures = np.random.default_rng(0).integers(0, 256, (4, 12, 16, 3), dtype=np.uint8)
    return Case(
        "fp8_flux",
        "image",
        "org/flux",
        "fp8",
        metrics=(
            Metric("lpips", "LPIPS", 0.2625, (0.125, 0.4), worst=0.4, limit=0.2),
            Metric("psnr", "PSNR (dB)", 24.5, (20.25, 28.75), worst=20.25),
        ),
        settings={"device": "cpu", "seeds": [42, 143], "backbone": "alexnet"},
        reference_cost=Cost(2.0, 32 * GB, 22 * GB),
        candidate_cost=Cost(2.5, 20 * GB, 14 * GB),
        samples=(
            Sample("a cup of coffee", 42, {"lpips": 0.125, "psnr": 28.75}, (), *pictures[:2]),
            Sample("a red fox", 143, {"lpips": 0.4, "psnr": 20.25}, (), *pictures[2:]),
        ),
    )


@pytest.fixture
def tuning():
    """Three blocks, in which harm grows with depth, and a head that only int8 can take."""
    parts = []
    for block, chosen in enumerate(("int4", "int4", "int8")):
        name, harm = f"model.layers.{block}", 10.0 ** (block - 4)
        fused = tuple(f"{name}.self_attn.{letter}_proj" for letter in "qkv")
        down = (f"{name}.mlp.down_proj",)
        parts += [
            Sensitivity("layers", fused, {"int4": harm, "int8": harm / 100}, "int4"),
            Sensitivity("attention", (f"{name}.self_attn",), {"int8": harm / 10}, "int8"),
            Sensitivity("layers", down, {"int4": 2 * harm, "int8": harm / 50}, chosen),
        ]
    parts.append(Sensitivity("layers", ("lm_head",), {"int8": 0.005}, "float"))
    return Tuning(
        goal="size",
        metric="kl_mean",
        max_bytes=None,
        float_model=PlanPoint(270_000_000, None, 0.0),
        estimates=tuple(PlanPoint(mb * 10**6, None, 10 ** (1 - mb / 60)) for mb in (110, 150, 240)),
        searched=(PlanPoint(125_000_000, None, 0.07), PlanPoint(140_000_000, None, 0.03)),
        gated=(PlanPoint(140_000_000, None, 0.06), PlanPoint(162_000_000, None, 0.0123)),
        harm="KL (nats)",
        sensitivities=tuple(parts),
        shares={"int4": 0.625, "int8": 0.25, "float": 0.125},
    )


@pytest.fixture
def tuned_case(text_case, tuning):
    return dataclasses.replace(text_case, tuning=tuning)


@pytest.fixture
def broken_case():
    settings = {"device": "cuda:99"}
    return Case("wan", "video", "org/wan", "fp8", settings=settings, error="no such folder")


@pytest.fixture
def suite(text_case, image_case, broken_case):
    """A pass, a failure and an error."""
    return Report([text_case, image_case, broken_case])


@pytest.fixture
def saved(tmp_path):
    def save(report, suffix):
        path = tmp_path / f"report{suffix}"
        report.save(path)
        return path.read_bytes().decode()

    return save


@pytest.fixture
def case_saying(image_case, tuning):
    """Builds a failed case that has the given text wherever a user's text can be."""

    def build(text):
        parts = (Sensitivity("layers", (text,), {"int8": 0.1}, "int8"),)
        return dataclasses.replace(
            image_case,
            id=text,
            reference=text,
            candidate=text,
            settings={"negative_prompt": text, f"<{text}>": 1},
            samples=tuple(dataclasses.replace(sample, name=text) for sample in image_case.samples),
            passages=(Passage(text, (text,), (0.5,)),),
            layers=tuple(LayerError(text, "fp8", 0.1) for _ in range(30)),
            faults=(text,),
            tuning=dataclasses.replace(tuning, harm=text, sensitivities=parts),
        )

    return build


class Element(dict):
    """An HTML element, which maps its attributes."""

    def __init__(self, tag, attributes=()):
        super().__init__(attributes)
        self.tag, self.children, self.text = tag, [], ""

    def all(self, tag=None, style=None):
        found = []
        for child in self.children:
            if tag in (None, child.tag) and style in (None, *child.get("class", "").split()):
                found.append(child)
            found += child.all(tag, style)
        return found


class TreeBuilder(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document")]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, attributes)
        self.open[-1].children.append(element)
        if tag not in ("br", "img", "meta", "wbr"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        for element in self.open:
            element.text += data


@pytest.fixture
def from_html():
    def parse(markup):
        builder = TreeBuilder()
        builder.feed(markup)
        (document,) = builder.open
        return document

    return parse


@pytest.fixture
def from_markdown(from_html):
    """Parses with GitHub's own library, which is told to let HTML through."""
    cmarkgfm = pytest.importorskip("cmarkgfm")
    options = cmarkgfm.Options.CMARK_OPT_UNSAFE
    return lambda text: from_html(cmarkgfm.github_flavored_markdown_to_html(text, options))
