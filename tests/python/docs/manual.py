"""The README and the pages under docs/, taken apart."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
_COMMAND = re.compile(r"([A-Z_]+=\S+ )*(narrowbit|python|pytest|make|pip|cmake) ")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int  # of its first line of code
    language: str
    code: str
    title: str | None = None  # the file that the reader saves it as

    @property
    def place(self):
        return f"{self.page.name}:{self.line}"


@dataclass
class Page:
    path: Path
    blocks: list[Block] = field(default_factory=list)
    # Of code within the text, by the anchor of the heading above them.
    sections: dict[str, list[str]] = field(default_factory=dict)
    links: list[str] = field(default_factory=list)

    @property
    def spans(self):
        return [span for spans in self.sections.values() for span in spans]


def read_page(path):
    page = Page(path)
    tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
    for index, token in enumerate(tokens):
        if token.type == "fence":
            title = re.search(r'title="(.+)"', token.info)
            language = token.info.partition(" ")[0]
            block = Block(path, token.map[0] + 2, language, token.content, title and title[1])
            page.blocks.append(block)
        elif token.type == "code_block":
            language = "sh" if _COMMAND.match(token.content) else "text"
            page.blocks.append(Block(path, token.map[0] + 1, language, token.content))
        elif token.type == "heading_open":
            spans = page.sections[_anchor(tokens[index + 1], page.sections)] = []
        for child in token.children or ():
            if child.type == "code_inline":
                spans.append(child.content)
            elif child.type in ("link_open", "image"):
                page.links.append(child.attrs.get("href") or child.attrs["src"])
    return page


def _anchor(heading, taken):
    """As GitHub makes it."""
    text = "".join(child.content for child in heading.children)
    anchor = plain = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
    repeats = 0
    while anchor in taken:
        repeats += 1
        anchor = f"{plain}-{repeats}"
    return anchor


PAGES = {
    path.name: read_page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
