import os

import pytest
import torch
import transformers

import narrowbit

MODEL = os.environ.get("NARROWBIT_EMBEDDING_MODEL", "sentence-transformers/all-MiniLM-L6-v2")
SENTENCES = [
    "The ferry leaves at dawn unless the harbour is frozen.",
    "How do I reverse a linked list without recursion?",
    "Preheat the oven to 220 degrees and roast the carrots for 25 minutes.",
    "Shares fell 4.2% after the bank warned that bad loans would rise in the third quarter.",
    "Mitochondria make most of a cell's ATP by oxidative phosphorylation.",
    "She had never seen the sea, and on the long train ride south she tried to imagine it, "
    "first as a lake without a far shore and then as a field of wheat turned blue.",
    "def add(a, b): return a + b",
]


@torch.no_grad()
def embed(model, batch):
    mask = batch["attention_mask"][..., None]
    return (model(**batch).last_hidden_state.float() * mask).sum(1) / mask.sum(1)


@pytest.mark.hub
@pytest.mark.parametrize("scheme", ["int8", "fp8"])
# In a text of one word, the special tokens and their outliers are half of the mean.
@pytest.mark.parametrize(
    ("texts", "limit"), [(SENTENCES, 0.99), (["Hello."], 0.98)], ids=["sentences", "one word"]
)
def test_embeddings_stay_close_to_float(scheme, texts, limit, device):
    dtype = torch.float16 if device == "cuda" else torch.float32
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    expected = embed(model, batch)
    actual = embed(narrowbit.quantize(model, scheme), batch)
    worst = torch.cosine_similarity(actual, expected).min().item()
    print(f"{scheme} on {device}: lowest cosine {worst:.5f}")
    assert not torch.equal(actual, expected)
    assert worst > limit
