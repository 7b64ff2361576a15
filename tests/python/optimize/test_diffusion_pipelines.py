"""Optimized pipelines, with diffusers' own features."""

import pytest
import torch

pytest.importorskip("diffusers", reason="needs the diffusion extra")

import diffusers

import narrowbit
from diffusion.support import predictions, tensors_of
from diffusion.test_with_diffusers import _OFFLOADS, quantized, random_lora
from narrowbit import ops
from narrowbit._optimize import is_optimized, optimize_with_report
from optimize.diffusion_blocks import FusedCalls
from tiny_models import relative_error
from tiny_pipelines import FAMILIES, tiny_pipeline

_BLOCKS = {"flux": 3, "z-image": 4, "qwen-image": 2, "wan": 2, "wan-2.2": 4}
# Of different lengths, so that there is a mask. Z-Image's pipeline rewrites the list it gets.
_PROMPTS = ["a cup", "a cup of coffee on a wooden table, by a window in the morning"]


@pytest.fixture
def calls(monkeypatch):
    return FusedCalls(monkeypatch)


@pytest.mark.parametrize("family", _BLOCKS)
def test_a_float_pipeline(family, device, calls, caplog):
    pipeline = tiny_pipeline(family).to(device)
    expected = predictions(pipeline, family, prompt=[*_PROMPTS])
    assert not is_optimized(pipeline)
    report = optimize_with_report(pipeline)
    assert (len(report.fused), report.left) == (_BLOCKS[family], {})
    assert is_optimized(pipeline)
    calls.count = 0
    with caplog.at_level("DEBUG", logger="narrowbit"):
        assert relative_error(predictions(pipeline, family, prompt=[*_PROMPTS]), expected) < 1e-4
    assert calls.count >= _BLOCKS[family]
    assert "unfused" not in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_fp8_with_8_bit_attention(family, device, monkeypatch, caplog):
    exact = predictions(tiny_pipeline(family, dtype=torch.bfloat16).to(device), family)
    monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", "int8")
    kernel, shapes = ops.attention, []

    def recorded(query, key, *others, **options):
        shapes.append((query.shape, key.shape))
        return kernel(query, key, *others, **options)

    pipeline = quantized(family, "fp8", attention="int8").to(device)
    monkeypatch.setattr(ops, "attention", recorded)
    unfused, expected_shapes = predictions(pipeline, family), shapes.copy()
    assert not optimize_with_report(pipeline).left
    shapes.clear()
    with caplog.at_level("DEBUG", logger="narrowbit"):
        fused = predictions(pipeline, family)
    assert "unfused" not in caplog.text
    assert shapes == expected_shapes != []
    assert 0 < relative_error(fused, exact) < 1.25 * relative_error(unfused, exact)


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_saving_writes_the_same_files(scheme, tmp_path):
    pipeline = quantized("flux", scheme)
    before = tensors_of(pipeline)
    narrowbit.save(pipeline.transformer, tmp_path / "plain")
    narrowbit.save(narrowbit.optimize(pipeline).transformer, tmp_path / "optimized")
    assert tensors_of(pipeline) == before
    assert _files(tmp_path / "optimized") == _files(tmp_path / "plain")


def test_save_pretrained_writes_the_same_files(tmp_path):
    model = tiny_pipeline("flux").transformer
    model.save_pretrained(tmp_path / "plain", max_shard_size="100KB")
    narrowbit.optimize(model).save_pretrained(tmp_path / "optimized", max_shard_size="100KB")
    assert _files(tmp_path / "optimized") == _files(tmp_path / "plain")


def _files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("offload", _OFFLOADS)
def test_offloading(offload, device, tmp_path):
    pipeline = quantized("flux", "fp8").to(device)
    unfused = predictions(pipeline, "flux")
    fused = predictions(narrowbit.optimize(pipeline), "flux")
    _OFFLOADS[offload](pipeline if offload == "disk" else pipeline.to("cpu"), device, tmp_path)
    for _ in range(2):
        output = predictions(pipeline, "flux")
        assert torch.equal(output, fused) or (offload != "model" and torch.equal(output, unfused))


@pytest.mark.parametrize("scheme", [None, "fp8"])
def test_a_lora_through_its_life(scheme, device, calls):
    pytest.importorskip("peft")
    plain, ours = pipelines = [tiny_pipeline("flux").to(device) for _ in range(2)]
    lora = random_lora(plain.transformer)
    for pipeline in pipelines if scheme else ():
        narrowbit.quantize(pipeline, scheme)
    narrowbit.optimize(ours)
    steps = [
        lambda pipeline: pipeline.load_lora_weights(dict(lora)),
        lambda pipeline: pipeline.disable_lora(),
        lambda pipeline: pipeline.enable_lora(),
        lambda pipeline: pipeline.fuse_lora(lora_scale=0.5),
    ]
    without = predictions(plain, "flux")
    for step in steps:
        for pipeline in pipelines:
            step(pipeline)
        assert torch.equal(predictions(ours, "flux"), predictions(plain, "flux"))
    for pipeline in pipelines:
        pipeline.unload_lora_weights()
    calls.count, expected = 0, predictions(plain, "flux")
    error = relative_error(predictions(ours, "flux"), expected)
    assert calls.count > 0
    assert error < relative_error(without, expected) / 10


def test_caching_hooks_on_the_blocks():
    plain, ours = tiny_pipeline("flux"), narrowbit.optimize(tiny_pipeline("flux"))
    uncached = predictions(ours, "flux")
    for pipeline in (plain, ours):
        pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))
    assert not optimize_with_report(ours).left
    cached = predictions(ours, "flux")
    assert (
        relative_error(cached, predictions(plain, "flux")) < 1e-5 < relative_error(cached, uncached)
    )
    ours.transformer.disable_cache()
    assert torch.equal(predictions(ours, "flux"), uncached)
