"""Which calls are timed. The clock is replaced, as no test depends on speed."""

import pytest
import torch

from narrowbit._bench import timing as clocks
from narrowbit._calibration import study_model
from narrowbit._nn import SCHEMES
from narrowbit._quantize import plan_candidates
from narrowbit._tune import timing
from narrowbit._tune.variants import Variants
from tiny_models import tiny_model, token_ids

BLOCKS = ["model.layers.0.self_attn", "model.layers.1.self_attn"]


def seconds_of(architecture, device):
    model, ids = tiny_model(architecture, dtype=torch.bfloat16).to(device), token_ids(device=device)
    candidates, schemes = plan_candidates(model, None), [SCHEMES["int4"], SCHEMES["int8"]]
    wanted = dict.fromkeys(candidates.layers, schemes)
    with torch.no_grad():
        study = study_model(model, candidates.layers, wanted, [ids], None, lambda *_: None)
    variants = Variants(model, study, dict.fromkeys(candidates.aliases, schemes))
    seconds = timing.module_seconds(variants, BLOCKS, lambda: model(ids), lambda *_: None)
    expected = {(name, own) for name in candidates.aliases for own in ("int4", "int8", "float")}
    assert seconds.keys() == expected | {
        (name, own) for name in BLOCKS for own in ("int8", "float")
    }
    return seconds


def test_each_shape_is_timed_once_at_the_size_that_runs(monkeypatch):
    shapes = []

    def clock(call, copies, device):
        shapes.append(tuple(call(copies - 1).shape))
        return 1e6 * shapes[-1][-1]

    monkeypatch.setattr(timing, "time_calls", clock)
    seconds = seconds_of("llama", "cpu")
    # q and o, k and v, gate and up, and down, in three schemes; attention declines 8 bits here.
    widths = [64, 32, 160, 64]
    assert sorted(shapes) == sorted([(2, 4, 24, 16), *((2, 24, width) for width in 3 * widths)])
    assert seconds["model.layers.1.mlp.up_proj", "int4"] == 160
    assert seconds[BLOCKS[1], "int8"] == seconds[BLOCKS[1], "float"]


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_the_real_clock_times_every_module(architecture, device, monkeypatch):
    monkeypatch.setattr(clocks, "_SECONDS", 0.001)
    monkeypatch.setattr(timing, "copies_to_rotate", lambda size: 2)
    monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", "int8")
    assert min(seconds_of(architecture, device).values()) > 0
