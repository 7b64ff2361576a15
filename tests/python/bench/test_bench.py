import json
import sys

import pytest
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from narrowbit._bench import moe, timing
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


FOUR_BIT = ["4bit", "-m", "32", "--shape", "256x512", "-d", "bf16"]


def test_4bit_reports_conversions_layers_and_sizes(capsys, monkeypatch, device):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # as if it were not installed
    conversions, layers, sizes = tables(capsys, *FOUR_BIT, "--device", device)
    assert [(row["scheme"], row["operation"]) for row in conversions] == [
        (scheme, operation)
        for scheme in ("nf4", "int4")
        for operation in ("quantize", "dequantize")
    ]
    assert [row["round-trip error"] for row in conversions[::2]] == pytest.approx(
        [0.092, 0.11], rel=0.05
    )
    assert [row["relative error"] for row in layers] == pytest.approx([0.092, 0.11], rel=0.05)
    assert not any("bitsandbytes" in column for column in conversions[0] | layers[0])

    weights = 256 * 512
    # Codes, then for nf4 a byte a block, a float for 256 of those, the tables and the offset.
    nf4 = weights // 2 + weights // 64 + 4 * (weights // 64 // 256 + 16 + 256 + 1)
    int4 = weights // 2 + 2 * weights // 128
    for stored, size, layer, conversion in zip(
        (nf4, int4), sizes, layers, conversions[::2], strict=True
    ):
        assert size["bits a weight"] == pytest.approx(8 * stored / weights, rel=0.002)
        assert 1e3 * conversion["GB/s"] * conversion["us"] == pytest.approx(
            size["bytes"] + 2 * weights
        )
        assert 1e3 * layer["GB/s"] * layer["us"] == pytest.approx(size["bytes"] + 2 * 32 * 768)


def test_4bit_times_bitsandbytes_beside_it(capsys, device):
    pytest.importorskip("bitsandbytes", reason="compares with bitsandbytes")
    conversions, layers, _ = tables(capsys, *FOUR_BIT, "--scheme", "nf4", "--device", device)
    for row in conversions + layers:
        assert row["x bitsandbytes nf4"] == pytest.approx(row["bitsandbytes nf4 us"] / row["us"])


@pytest.mark.parametrize("shape", ["33x128", "64x96"])
def test_4bit_runs_shapes_that_bitsandbytes_cannot(capsys, caplog, shape):
    pytest.importorskip("bitsandbytes", reason="compares with bitsandbytes")
    _, layers, _ = tables(capsys, "4bit", "-m", "1", "--shape", shape, "--device", "cpu")
    assert [row["scheme"] for row in layers] == ["nf4", "int4"]
    assert "bitsandbytes' layer sits out" in caplog.text


def test_attention_reports_time_error_and_the_quantizers(capsys, device):
    shapes = ["2x2x200x64", "2x2x200x64:causal"]
    rows, quantizers = tables(
        capsys, "attention", "--shape", *shapes, "-d", "bf16", "--device", device
    )
    assert [row["shape"] for row in rows] == shapes
    elements = 2 * 2 * 200 * 64
    baseline = "PyTorch" if device == "cpu" else "FlashAttention"
    for row, operations in zip(rows, (4 * 200 * elements, 2 * 200 * elements), strict=True):
        assert 1e6 * row["TOPS"] * row["us"] == pytest.approx(operations)
        assert row[f"x {baseline}"] == pytest.approx(row[f"{baseline} us"] / row["us"])
        assert 0.005 < row["relative L1"] < 0.04
        assert 0 < row["1 - cosine"] < 0.001
    moved = {row["quantizer"]: 1e3 * row["GB/s"] * row["us"] / elements for row in quantizers}
    expected = {"per_block_int8": 6, "per_warp_int8": 6, "sub_mean": 4, "per_channel_fp8": 3.32}
    assert moved == pytest.approx(expected, rel=0.01)


MOE = ["moe", "-m", "24", "--shape", "256x128x8x2", "-d", "bf16"]


def test_moe_compares_with_the_fastest_float_path(capsys, device):
    [rows] = tables(capsys, *MOE, "--scheme", "int8", "fp8", "nf4", "--device", device)
    floats, ours = rows[:-3], rows[-3:]
    assert [row["path"] for row in floats[:2]] == ["transformers eager", "transformers batched_mm"]
    assert max(row["relative error"] for row in floats) < 0.01
    assert [row["relative error"] for row in ours] == pytest.approx([0.022, 0.065, 0.16], rel=0.2)
    for row in rows:
        assert row["x fastest float"] * row["us"] == pytest.approx(min(r["us"] for r in floats))
        assert 1e6 * row["TOPS"] * row["us"] == pytest.approx(2 * 48 * 3 * 256 * 128)
    if device == "cuda":
        assert [row["in a graph"] for row in floats[:2] + ours] == ["no", *["yes"] * 3, "no"]


def test_moe_notes_a_path_that_fails_or_does_not_fit(capsys, caplog, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("no kernel\nfor this device")

    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "grouped_mm", fail)
    monkeypatch.setattr(moe, "_HOST_ROOM", 0)
    [rows] = tables(capsys, *MOE, "--device", "cpu")
    assert [row["path"] for row in rows] == ["transformers eager", "int8", "fp8"]
    assert "batched_mm sits out at 24 tokens: it would copy" in caplog.text
    assert "grouped_mm sits out at 24 tokens: no kernel" in caplog.text


def test_memory_counts_int4s_scales_in_16_bits(capsys):
    [[nf4, int4]] = tables(capsys, "memory", "--scheme", "nf4", "int4")
    quantized, others = 32 * 4096 * (6144 + 4096 + 3 * 14336), 2 * 128256 * 4096 + 65 * 4096
    for row, bits in ((nf4, 4 + 8 / 64 + 32 / 64 / 256), (int4, 4 + 16 / 128)):
        assert row["GB"] == pytest.approx((quantized * bits / 8 + 2 * others) / 1e9, rel=1e-4)


def test_sizes_beyond_memory_exit_2(capsys, device):
    assert main(["bench", "linear", "--shape", "10000000x10000000", "--device", device]) == 2
    assert "do not fit" in capsys.readouterr().err


def test_memory_prints_markdown(capsys):
    assert main(["bench", "memory", "--scheme", "int8"]) == 0
    assert "| scheme | GB | x smaller |\n| --- | --- | --- |\n| int8 | 9.09 | 1.77 |" in (
        capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("softmax", "FAMILY is 'softmax'"),
        ("attention --shape 64x64", "such as 1x24x4608x128"),
        ("attention --shape 1x1x64x64:casual", "--shape has '64:casual'"),
        ("attention --shape 1x1x64x512", "the most is 256"),
        ("moe --shape 64x64", "such as 2048x768x128x8"),
        ("moe --shape 64x64x2x3", "such as 2048x768x128x8"),
        ("moe --scheme fp8-static", "no static scheme"),
        ("moe --scheme int4 --shape 64x48x2x1", "multiples of 32 for int4"),
        ("smoothquant -m 0", "-m has '0'"),
        ("smoothquant -d int8", "-d has 'int8'"),
        ("linear -n 64", "`bench linear` does not use it"),
        ("linear --shape 64", "needs to be NxK"),
        ("4bit --scheme int8", "needs a 4-bit one"),
        ("linear --scheme int4 --shape 64x48", "int4 needs a multiple of 32"),
        ("--scheme int7", "int7"),
    ],
)
def test_bad_options_exit_2_before_anything_runs(capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert output.out == ""
