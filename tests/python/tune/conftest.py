import random

import pytest
import torch

from tiny_models import tiny_model, tiny_tokenizer


def _words(seed):
    generator = random.Random(seed)
    words = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog.", "Why", "not?"]
    return " ".join(generator.choices(words, k=2000))


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A Llama with one block that matters far more than the others, and two texts."""
    root = tmp_path_factory.mktemp("to tüne")
    model = tiny_model(num_hidden_layers=3, initializer_range=0.06, max_position_embeddings=64)
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight *= 8
    model.save_pretrained(root / "llama")
    tiny_tokenizer().save_pretrained(root / "llama")
    (root / "calibration.txt").write_text(_words(0))
    (root / "text.txt").write_text(_words(1))
    return root


@pytest.fixture
def data(files):
    return {
        "calibration": files / "calibration.txt",
        "text": files / "text.txt",
        "max_tokens": 1024,
    }
