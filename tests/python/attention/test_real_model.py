"""SmolLM2 on WikiText-2, found as in tests/python/quality. Add -s to see the figures."""

import os
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from attention_reference import cosine
from narrowbit import ops
from perplexity_reference import perplexity

FOLDER = os.environ.get("NARROWBIT_TEST_DATA")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 2048

pytestmark = [
    pytest.mark.hub,
    pytest.mark.usefixtures("fast_float_products"),
    pytest.mark.skipif(not FOLDER, reason="NARROWBIT_TEST_DATA does not name the WikiText files"),
]


def test_every_layer_and_the_perplexity_stay_close_to_float(device, forced, monkeypatch):
    text = (Path(FOLDER) / "wikitext2-test.txt").read_text(encoding="utf-8")[:50_000]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"][: 2 * WINDOW])
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    reference = perplexity(model, ids, window=WINDOW)

    cosines, attend = [], ops.attention

    def compared(*operands, scale, causal):
        out = attend(*operands, scale=scale, causal=causal)
        exact = scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
        cosines.append(cosine(out, exact))
        return out

    monkeypatch.setattr(ops, "attention", compared)
    model.set_attn_implementation("narrowbit")
    ours = perplexity(model, ids, window=WINDOW)
    print(f"perplexity {ours:.3f}, float {reference:.3f}, lowest cosine {min(cosines):.5f}")
    assert len(cosines) == 2 * model.config.num_hidden_layers
    assert min(cosines) >= 0.995
    assert ours / reference < 1.01
