"""Optimizing SmolLM2 in int8 costs it no quality. Add -s to see the figures."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import narrowbit
from narrowbit import ops
from narrowbit._optimize import optimize_with_report
from narrowbit._optimize.verification import Probes
from optimize.llama_support import counting, decoded_logits

pytestmark = pytest.mark.hub
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW = 24, 40
TEXT = " ".join(topics["objects"].split())  # prose that every Python has: its own reference


@torch.no_grad()
def test_the_kl_from_float_is_at_most_a_tenth_higher(device, tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    windows = ids[0, : WINDOWS * WINDOW].view(-1, WINDOW).to(device)
    reference = narrowbit.load(MODEL, dtype=torch.float32, device_map=device)
    model = narrowbit.quantize(copy.deepcopy(reference), "int8", calibration=[windows[-1:]])
    prompt, rest = windows[:, :4], windows[:, 4:]

    def logits_of(one):
        return one(windows[:, :-1], logits_to_keep=rest.shape[1]).logits.flatten(0, 1)

    def kl(logits):
        return ops.compare_logits(expected, logits, rest.flatten()).kl.mean().item()

    expected = logits_of(reference)
    before = kl(logits_of(model))
    narrowbit.optimize(model)
    with counting(method="__call__") as calls, counting() as steps:
        called = kl(logits_of(model))
        assert calls.call_count == len(model.model.layers)
        decoded = kl(decoded_logits(model, {"input_ids": prompt}, rest).flatten(0, 1))
        assert steps.called
    print(f"KL {before:.5f}; optimized {called:.5f} in one call, and {decoded:.5f} in decoding")
    assert max(called, decoded) <= 1.1 * before

    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    report = narrowbit.gate(reference, model, text=tmp_path / "text.txt", window=64, max_tokens=128)
    assert report
    assert report.cases[0].settings["optimized"]


def test_an_unlucky_probe_leaves_no_layer(monkeypatch):
    """With this seed, a decoding probe of 8 rows left a sound layer."""
    usual = Probes.__init__

    def reseeded(self, *arguments):
        usual(self, *arguments)
        self._generator.manual_seed(7)

    monkeypatch.setattr(Probes, "__init__", reseeded)
    model = narrowbit.quantize(narrowbit.load(MODEL, dtype=torch.bfloat16), "fp8")
    assert optimize_with_report(model).left == {}
