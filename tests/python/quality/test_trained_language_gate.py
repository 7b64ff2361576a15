"""The gate on a trained model. Add -s to see its tables."""

import pytest
import torch

import narrowbit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("fast_float_products")]


def test_fp8_passes_until_its_scales_are_damaged(tmp_path):
    reference = narrowbit.load(MODEL, dtype=torch.float32)
    candidate = narrowbit.load(MODEL, dtype=torch.float32)
    narrowbit.quantize(candidate, "fp8", calibration="self")
    narrowbit.save(candidate, tmp_path / "fp8")
    options = {"window": 64, "max_tokens": 1024}
    sound = narrowbit.gate(reference, tmp_path / "fp8", **options)
    print(sound)
    assert sound
    assert 0 < sound["kl_mean"] < 0.05

    # As if a converter had put one layer's scales in the wrong order.
    name = "model.layers.11.mlp.down_proj"
    scales = candidate.get_submodule(name).weight_scale
    scales.data = scales.data.flip(0)
    damaged = narrowbit.gate(reference, candidate, **options)
    print(damaged)
    assert not damaged
    assert max(damaged.cases[0].layers, key=lambda layer: layer.error).name == name
