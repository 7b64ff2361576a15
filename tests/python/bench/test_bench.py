import json

import pytest

from narrowbit._bench import timing
from narrowbit._cli import main


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 0)


def tables(capsys, *arguments):
    assert main(["bench", *arguments, "--json"]) == 0
    return [table["rows"] for table in json.loads(capsys.readouterr().out)["tables"]]


def test_smoothquant_covers_three_forms_and_every_listed_case(capsys):
    lists = ["-m", "1", "3", "-n", "64,72", "-d", "fp16", "-d", "bf16"]
    forms = tables(capsys, *lists, "smoothquant", "--device", "cpu")
    assert len(forms) == 3
    for rows in forms:
        cases = {(row["dtype"], row["m"], row["n"]) for row in rows}
        assert cases == {
            (d, m, n) for d in ("float16", "bfloat16") for m in (1, 3) for n in (64, 72)
        }
        assert {row["wrong values"] for row in rows} == {0}


def test_linear_reports_each_formats_error(capsys, device):
    schemes = ["--scheme", "int8", "fp8-static", "int8-weight"]
    [rows] = tables(
        capsys, "linear", "-m", "32", "--shape", "256x512", *schemes, "--device", device
    )
    errors = [row["relative error"] for row in rows]
    assert errors == pytest.approx([0.0105, 0.037, 0.0075], rel=0.15)


def test_sizes_beyond_memory_exit_2(capsys, device):
    assert main(["bench", "linear", "--shape", "10000000x10000000", "--device", device]) == 2
    assert "do not fit" in capsys.readouterr().err


def test_memory_prints_markdown(capsys):
    assert main(["bench", "memory", "--scheme", "int8"]) == 0
    assert "| scheme | GiB | x smaller |\n| --- | --- | --- |\n| int8 | 8.46 | 1.77 |" in (
        capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("attention", "FAMILY is 'attention'"),
        ("smoothquant -m 0", "-m has '0'"),
        ("smoothquant -d int8", "-d has 'int8'"),
        ("linear -n 64", "`bench linear` does not use it"),
        ("linear --shape 64", "the form NxK"),
        ("--scheme int7", "int7"),
    ],
)
def test_bad_options_exit_2_before_anything_runs(capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert output.out == ""
