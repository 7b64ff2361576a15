import pytest
import torch

from perplexity_reference import perplexity
from tiny_models import BOS, tiny_model, token_ids


@pytest.mark.parametrize("bos", [None, BOS])
@torch.no_grad()
def test_only_the_second_half_of_each_whole_window_counts(bos, device):
    model, ids = tiny_model(initializer_range=0.2).to(device), token_ids(1, 53)[0]
    windows = ids[:48].view(3, 16).to(device, copy=True)
    if bos is not None:
        windows[:, 0] = bos
    labels = windows.clone()
    labels[:, :9] = -100  # position 8 makes the first prediction that counts
    expected = model(windows, labels=labels).loss.exp().item()
    assert perplexity(model, ids, window=16, bos_token_id=bos) == pytest.approx(expected, rel=1e-4)
    assert BOS not in ids
