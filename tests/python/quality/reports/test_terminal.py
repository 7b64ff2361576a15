import dataclasses
import io
import re
import sys

import pytest
from rich.cells import cell_len

from narrowbit._quality.reports import Report, print_report
from narrowbit._quality.results import Cost, Sample

FIGURE = re.compile(r"\d+(?:\.\d+)+|\d+%(?!\s+interval)")


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def on_screen(monkeypatch):
    def show(report, columns):
        screen = Screen()
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.delenv("NO_COLOR", raising=False)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", screen)
            print_report(report)
        return screen.getvalue()

    return show


def without_colour(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def rows(report):
    return [re.split(r"\s{2,}", line) for line in str(report).splitlines()]


def test_the_table_holds_the_figures_and_the_savings(text_case):
    table = rows(Report([text_case]))
    assert ["KL mean", "0.0123", "0.0101 to 0.0152", "1.7500", "0.05", "PASS"] in table
    assert ["Time", "12.50 s", "5.00 s", "2.50x the speed"] in table
    assert ["Peak memory", "4.00 GB", "3.00 GB", "25% less"] in table
    assert ["Weights", "2.00 GB", "1.00 GB", "50% less"] in table
    assert table[-1] == ["1 of 1 case passed: PASS"]


def test_a_loss_is_not_called_a_saving_and_what_is_unknown_is_left_out(text_case):
    costs = {"reference_cost": Cost(0.0, None, 10**6), "candidate_cost": Cost(1.0, None, 1_500_000)}
    table = rows(Report([dataclasses.replace(text_case, **costs)]))
    assert ["Weights", "1.00 MB", "1.50 MB", "50% more"] in table
    assert ["Time", "0.000 s", "1.00 s"] in table
    assert not any(row[0] in ("Peak memory", "Tokens/s") for row in table)


def test_a_suite_ends_with_each_outcome_and_the_verdict(suite):
    assert rows(suite)[-5:] == [
        ["smol_int8", "KL mean", "0.0123", "0.05", "25%", "PASS"],
        ["fp8_flux", "LPIPS", "0.2625", "0.2", "38%", "FAIL"],
        ["wan", "ERROR"],
        [""],
        ["1 of 3 cases passed, 1 could not be run: FAIL"],
    ]


def test_only_the_worst_samples_are_listed_and_nan_is_worst(image_case):
    scores = [0.1, 0.7, float("nan"), 0.3, 0.2, 0.6, 0.5]
    samples = tuple(Sample(f"n{i}", None, {"lpips": score}) for i, score in enumerate(scores))
    text = str(Report([dataclasses.replace(image_case, samples=samples)]))
    assert "worst 5 of 7" in text
    assert re.findall(r"^n(\d)", text, re.MULTILINE) == ["2", "1", "5", "6", "3"]


@pytest.mark.parametrize("columns", [20, 33, 48, 60, 80, 200])
def test_any_terminal_shows_every_figure_whole(suite, image_case, on_screen, columns):
    wordy = dataclasses.replace(image_case.samples[0], name="一只 红色的 狐狸 in the snow " * 6)
    report = Report([*suite.cases, dataclasses.replace(image_case, samples=(wordy, wordy))])
    coloured = on_screen(report, columns)
    text = without_colour(coloured)
    assert text != coloured
    assert FIGURE.findall(text) == FIGURE.findall(str(report))
    assert all(cell_len(line) <= columns for line in text.splitlines() if " " in line.strip())
    assert text.endswith("FAIL\n")


def test_a_pipe_gets_the_plain_table_whatever_the_environment_says(suite, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    print_report(suite)
    assert capsys.readouterr().out == f"{suite}\n"


def test_an_output_that_is_not_utf8_gets_escapes(case_saying, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), encoding="latin-1")
    monkeypatch.setattr(sys, "stdout", output)
    print_report(Report([case_saying("café 猫")]))
    assert b"Reference: caf\xe9 \\u732b\n" in output.buffer.getvalue()
