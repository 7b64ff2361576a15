"""A tuned plan in the terminal, Markdown and JSON."""

import json
import math
from dataclasses import replace

import pytest

from narrowbit._quality.reports import Report
from narrowbit._quality.reports.parts import Place, place_of
from narrowbit._quality.results import Metric
from narrowbit._quality.tuning_results import PlanPoint, Sensitivity

FACTS = [
    "Goal: smallest size",
    "Size: 162.0 MB against 270.0 MB in float (60%)",
    "Shares of the weights: int4 62.5%, int8 25.0%, float 12.5%",
    "Attention: int8 in 3 of 3 blocks",
]


def lines(case):
    return [" ".join(line.split()) for line in str(Report([case])).splitlines()]


def test_the_terminal_sums_up_the_plan(tuned_case):
    shown = lines(tuned_case)
    start = shown.index(FACTS[0])
    assert shown[start : start + 9] == [
        *FACTS,
        "",
        "Sensitive part (worst 5 of 10) Harm in int4 Harm in int8 Chosen",
        "model.layers.2.mlp.down_proj 0.0200 0.000200 int8",
        "model.layers.2.self_attn.{q_proj,k_proj,v_proj} 0.0100 0.000100 int4",
        "lm_head 0.00500 float",
    ]
    assert "Weights 2.00 GB 1.00 GB 50% less" in shown
    assert "Peak memory 4.00 GB 3.00 GB 25% less" in shown
    assert shown[-1].endswith("PASS")


def test_markdown_sums_up_the_plan(tuned_case, saved, from_markdown):
    document = from_markdown(saved(Report([tuned_case]), ".md"))
    assert [item.text for item in document.all("li")] == FACTS
    rows = [[cell.text for cell in row.children] for row in document.all("tr")]
    assert ["model.layers.2.self_attn (attention)", "", "0.00100", "int8"] in rows


def test_the_goal_speed_gives_the_time(tuned_case, tuning):
    old, new = PlanPoint(200, 0.03, 0.0), PlanPoint(100, 0.012, 0.01)
    timed = replace(tuning, goal="speed", float_model=old, gated=(new,))
    shown = lines(replace(tuned_case, tuning=timed))
    assert "Layer time: 12 ms against 30 ms in float (2.50x the speed)" in shown


def test_json_holds_all_of_it(tuned_case, text_case, tuning):
    broken = Sensitivity("layers", ("a", "b"), {"int4": math.nan, "int8": 0.0}, "float")
    case = replace(tuned_case, tuning=replace(tuning, sensitivities=(broken,), searched=()))
    tuned, plain = json.loads(Report([case, text_case]).to_json())["cases"]
    assert plain["tuning"] is None
    found = tuned["tuning"]
    assert found["gated"][-1] == {"weight_bytes": 162_000_000, "seconds": None, "value": 0.0123}
    assert (len(found["estimates"]), found["searched"], found["shares"]) == (3, [], tuning.shares)
    assert found["sensitivities"][0]["harms"] == {"int4": "NaN", "int8": 0}


@pytest.mark.parametrize(
    ("size", "budget", "line"),
    [
        (149_200_000, 150_000_000, "Size 149.2 MB 150.0 MB PASS"),
        (150_000_000, 150_000_000, "Size 150.0 MB 150.0 MB PASS"),
        (1_420_000_000, 1_250_000_000, "FAIL: Size is 1.42 GB, above the limit of 1.25 GB"),
        (150_002_000, 150_000_000, "FAIL: Size is 150.002 MB, above the limit of 150.000 MB"),
    ],
)
def test_a_budget_reads_as_a_size(tuned_case, tuning, size, budget, line):
    metrics = Metric("kl_mean", "KL", 0.1), Metric("weight_bytes", "Size", size, limit=budget)
    shown = lines(replace(tuned_case, metrics=metrics, tuning=replace(tuning, max_bytes=budget)))
    assert line in shown
    assert "Goal: best quality" in shown


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("transformer.h.3.mlp.c_fc", Place("transformer.h", (3,), "mlp.c_fc")),
        ("blocks.7.attn.to_out.0", Place("blocks", (7,), "attn.to_out.0")),
        ("layers.2.mlp.experts.17.w1", Place("layers", (2,), "mlp.experts.*.w1")),
        (
            "unet.down_blocks.1.attentions.0.transformer_blocks.4.ff.net.2",
            Place("unet.down_blocks", (1, 0, 4), "ff.net.2"),
        ),
        ("2", Place("", (2,), "layer")),
        ("transformer.x_embedder", None),
        ("time_embedding.linear_1", None),
    ],
)
def test_a_name_gives_the_block_and_the_role(name, place):
    assert place_of(Sensitivity("layers", (name,), {}, "float")) == place
