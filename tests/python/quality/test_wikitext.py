"""Perplexity on WikiText-2 (Merity et al. 2016, from Wikipedia, CC BY-SA 3.0).

NARROWBIT_TEST_DATA names a folder with wikitext2-test.txt (`wiki.test.raw`) and
wikitext2-valid-head.txt (the first 1,173 lines of `wiki.valid.raw`). Add -s to see the figures.
"""

import functools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import narrowbit
from narrowbit._calibration import observation, text_windows
from perplexity_reference import perplexity

FOLDER = os.environ.get("NARROWBIT_TEST_DATA")
MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
TOKENS = 20_000

pytestmark = [
    pytest.mark.hub,
    pytest.mark.usefixtures("fast_float_products"),
    pytest.mark.skipif(not FOLDER, reason="NARROWBIT_TEST_DATA does not name the WikiText files"),
]


def read(name):
    return (Path(FOLDER) / name).read_text(encoding="utf-8")


@functools.cache
def sampler(name):
    """Lets the model write its text only once, as that is the same for every scheme."""
    sample_text, texts = observation.sample_text, []

    def sample_once(model, progress):
        if not texts:
            texts.append(sample_text(model, progress))
        return texts[0]

    return sample_once


@functools.cache
def score(name, scheme=None, calibration=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    if calibration == "text":
        calibration = text_windows(tokenizer, read("wikitext2-valid-head.txt"))
    if scheme is not None:
        with mock.patch.object(observation, "sample_text", sampler(name)):
            narrowbit.quantize(model, scheme, calibration=calibration)
    ids = tokenizer(read("wikitext2-test.txt"), verbose=False)["input_ids"][:TOKENS]
    return perplexity(model, torch.tensor(ids))  # neither tokenizer adds a BOS


@pytest.mark.parametrize(
    ("name", "scheme", "calibration"),
    [
        ("smollm2", "int8", "self"),
        ("smollm2", "fp8", "self"),
        ("gpt2", "int8", "self"),
        ("gpt2", "int8", "text"),
        ("gpt2", "fp8", "self"),
    ],
)
def test_perplexity_stays_within_3_percent(name, scheme, calibration):
    reference, quantized = score(name), score(name, scheme, calibration)
    print(f"{name} {scheme}, calibration {calibration}: {quantized:.3f}, float {reference:.3f}")
    assert quantized / reference < 1.03
