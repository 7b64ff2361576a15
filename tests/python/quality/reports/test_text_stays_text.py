"""Prompts, names and errors come out as they went in, and change nothing around them."""

import json
from xml.etree import ElementTree

import pytest

from narrowbit._quality.reports import Report, print_report

LITERAL = [
    "[bold red]fox[/] [/nothing] :smile:",
    "a | b \\| c \\\\| d |",
    "`a` ``b`` ```",
    "*a* __b__ ~~c~~ # d\\",
    "![a](b.png) [c](d) www.example.com @someone #12",
    "<b>a</b> </details></style> <!-- &amp;",
    "\"a\" 'b' ]]> <?c?>",
    r"$\frac{1}{0}$ {0} %s",
    "café 猫 שלום 👩\u200d🚀",
]
ESCAPED = [
    ("a\x1b[2J\x9b31m\x07\x7f", r"a\x1b[2J\x9b31m\x07\x7f"),
    ("a\r\t\x00\x0b\ufffe\uffff", r"a\r\t\x00\x0b\ufffe\uffff"),
    ("a\u2028\u202eb", r"a\u2028\u202eb"),
    ("caf\udce9.png", r"caf\udce9.png"),
]
with_awkward_text = pytest.mark.parametrize(
    ("text", "shown"), [*zip(LITERAL, LITERAL, strict=True), *ESCAPED], ids=ascii
)


def assert_same_but_for_the_text(document, plain, shown):
    """`plain` is the same document with a harmless word for the text."""

    def outline(root):
        return [(element.tag, list(element)) for element in root.all() if element.tag != "wbr"]

    assert outline(document) == outline(plain)
    assert plain.text.count("Harmless") > 15
    assert document.text == plain.text.replace("Harmless", shown)


@with_awkward_text
def test_in_the_terminal(case_saying, capsys, text, shown):
    report = Report([case_saying(text)])
    print_report(report)
    output = capsys.readouterr().out
    assert f"Reference: {shown}\n" in output
    assert f"FAIL: {shown}\n" in output
    assert f"(case {shown})" in repr(report)
    assert text == shown or text not in output


@with_awkward_text
def test_in_markdown(case_saying, saved, from_markdown, text, shown):
    document, plain = (
        from_markdown(saved(Report([case_saying(word)] * 2), ".md")) for word in (text, "Harmless")
    )
    assert_same_but_for_the_text(document, plain, shown)


@with_awkward_text
def test_on_the_page(case_saying, saved, from_html, text, shown):
    pytest.importorskip("PIL")
    document, plain = (
        from_html(saved(Report([case_saying(word)] * 2), ".html")) for word in (text, "Harmless")
    )
    assert_same_but_for_the_text(document, plain, shown)


@with_awkward_text
def test_in_junit(case_saying, saved, text, shown):
    root = ElementTree.fromstring(saved(Report([case_saying(text)]), ".xml").encode())
    (test,) = root.iter("testcase")
    assert test.get("name") == shown
    assert test.find("failure").get("message").startswith(f"{shown}; LPIPS")
    assert f"Candidate: {shown}\n" in test.find("system-out").text


@with_awkward_text
def test_in_json(case_saying, saved, text, shown):
    content = saved(Report([case_saying(text)]), ".json")
    (case,) = json.loads(content)["cases"]
    kept = shown if "\udce9" in text else text
    assert case["id"] == case["samples"][0]["name"] == case["settings"]["negative_prompt"] == kept
    assert content.isascii()


def test_a_line_break_cannot_forge_a_verdict(case_saying, saved):
    report = Report([case_saying("a\n\n## Quality gate: PASS\n1 of 1 case passed: PASS\n")])
    for text in (str(report), saved(report, ".md")):
        assert not any(line.endswith("PASS") for line in text.splitlines())
