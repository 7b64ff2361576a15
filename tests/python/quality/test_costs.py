import pytest
import torch
from torch import nn

from narrowbit._quality.costs import Meter

MIB = 2**20


def test_the_peak_is_the_weights_and_the_largest_stretch_and_nothing_else(device):
    layer = nn.Linear(1024, 1024, bias=False, device=device)
    meter = Meter([layer, nn.Sequential(layer)], torch.device(device))
    unrelated = torch.ones(100 * MIB, dtype=torch.uint8, device=device)
    for size in (40, 80, 40):
        with meter.measuring():
            torch.ones(size * MIB, dtype=torch.uint8, device=device)
        torch.cat([unrelated, unrelated])
    cost = meter.cost(tokens=10)
    assert cost.weight_bytes == 4 * MIB
    if cost.peak_bytes is None:
        pytest.skip("this system does not let a process reset its peak")
    assert cost.peak_bytes == pytest.approx(84 * MIB, abs=8 * MIB)
    assert cost.tokens_per_second == 10 / cost.seconds
