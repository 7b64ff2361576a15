"""The rise of the peak resident size, which counts the pages of mapped files too."""

import re
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("diffusers", reason="needs the diffusion extra")

import diffusers

import narrowbit
from narrowbit._cli import main
from narrowbit._diffusion.checkpoint import saving
from narrowbit._heap import release_freed_memory
from tiny_pipelines import tiny_pipeline

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of(work):
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def test_converting_and_loading_never_hold_the_float_model(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SHARD_BYTES", 4 * 10**6)
    pipeline = tiny_pipeline("wan")
    pipeline.save_pretrained(tmp_path / "small")
    config = dict(pipeline.transformer.config, num_attention_heads=16, ffn_dim=2048, num_layers=12)
    pipeline.transformer = diffusers.WanTransformer3DModel.from_config(config)
    pipeline.save_pretrained(tmp_path / "large")
    float_bytes = pipeline.transformer.get_memory_footprint()
    del pipeline

    def convert(name):
        target = str(tmp_path / f"{name}-int8")
        options = ["--scheme", "int8", "--device", "cpu", "-o", target]
        assert main(["quantize", str(tmp_path / name), *options]) == 0
        return target

    narrowbit.load(convert("small"))  # so that no code is paged in later
    converting = peak_of(lambda: convert("large"))
    loading = peak_of(lambda: narrowbit.load(tmp_path / "large-int8", dtype=torch.float32))
    print(f"{float_bytes=}, {converting=}, {loading=}")
    assert converting < float_bytes / 5
    assert loading < float_bytes / 2.5  # the codes are a quarter of it
