"""The worst stretches of text, with each token shaded by its KL divergence."""

import bisect
from collections.abc import Iterator

from narrowbit._quality.reports.page.markup import Html, note, tag
from narrowbit._quality.reports.tables import badness
from narrowbit._quality.reports.wording import figure
from narrowbit._quality.results import Case, Passage

# Fixed, so that a good model's worst passage does not look like a bad one's.
_SHADES_FROM = (0.01, 0.03, 0.1, 0.3, 1, 3)


def passages_section(case: Case) -> Iterator[Html]:
    if not case.passages:
        return
    yield tag("h3", "Worst passages")
    shades = (tag("span", f"≥{kl}", class_=_shade(kl)) for kl in _SHADES_FROM)
    yield tag(
        "div",
        note("Each token is shaded by the KL of its prediction, in nats. Grey text is context."),
        tag("div", *shades, class_="shades"),
        class_="legend",
    )
    yield from map(_passage, case.passages)


def _passage(passage: Passage) -> Html:
    pairs = list(zip(passage.tokens, passage.kl, strict=True))
    tokens = (
        tag("span", *_with_breaks(token), class_=_shade(kl), title=f"KL {figure(kl)}")
        for token, kl in pairs
    )
    context = tag("span", *_with_breaks(passage.context), class_="context")
    parts = [tag("p", context, *tokens, class_="tokens")]
    if pairs:
        token, kl = max(pairs, key=lambda pair: badness(pair[1]))
        parts.append(note(f"Highest KL {figure(kl)}, at ", tag("code", token)))
    return tag("blockquote", *parts)


def _with_breaks(text: str) -> Iterator[str]:
    """A line break gets a mark, or it would have nothing to shade."""
    first, *others = text.split("\n")
    yield first
    for line in others:
        yield from ("↵", tag("br"), line)


def _shade(kl: float) -> str:
    return f"kl{bisect.bisect_right(_SHADES_FROM, badness(kl))}"
